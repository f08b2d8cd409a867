// Applies the differences in which values are recorded. `recording/patch.rs` has their forms.

/** The value after the patch. The old one is left as it is, and shares what has not changed. */
export function patched(value, patch) {
  if (Array.isArray(patch)) {
    return patch.length === 1 ? patch[0] : value.slice(patch[0]).concat(patch[1]);
  }
  if (Array.isArray(value)) {
    return value.map((item, index) => (index in patch ? patched(item, patch[index]) : item));
  }
  // A topic may be called `__proto__`, which an assignment to an object would not store.
  const fields = new Map(Object.entries(value));
  for (const [name, change] of Object.entries(patch)) {
    if (change === 0) fields.delete(name);
    else fields.set(name, patched(fields.get(name), change));
  }
  return Object.fromEntries(fields);
}
