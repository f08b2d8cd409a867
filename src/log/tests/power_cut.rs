pub fn observe(step: crate::log::disk::Step) {
    match step {
        crate::log::disk::Step::Changed(p) | crate::log::disk::Step::Synced(p) => _ = p,
    }
}
