// Tells from one view of a replica and the next what it has truncated.

const KEPT = 100;

/**
 * The records that a replica has been seen to hold, and has since cut off its log. Those that the
 * new view has not read as far as are `unjudged` until a later one does.
 */
export function losses(before, after) {
  const seen = [...(before?.records ?? []), ...(before?.unjudged ?? [])];
  const isCut = ({ offset, epoch }) =>
    offset >= after.log_end ||
    after.records.some((it) => it.offset === offset && it.epoch !== epoch);
  const cut = seen.filter(isCut);
  const unjudged = seen.filter((it) => it.offset >= after.read_until && !isCut(it));
  const latest = new Map([...(before?.discarded ?? []), ...cut].map((it) => [it.offset, it]));
  const discarded = [...latest.values()].sort((a, b) => a.offset - b.offset).slice(-KEPT);
  return { discarded, unjudged };
}
