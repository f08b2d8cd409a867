//! Decides where replicas go. This is a pure function, in which brokers, racks and partitions are
//! numbered from 0.
//!
//! The goals, of which each gives way to those before it:
//!
//! 1. Each partition has its number of replicas, spread as evenly over the racks as they can be.
//! 2. The brokers' numbers of replicas are as even as that allows. This is exact.
//! 3. Few bytes are copied, and each broker's bytes are near its share. No quick method finds the
//!    best answer to this, so [`disks`] searches for a good one.
//! 4. The brokers' numbers of preferred leaders are as even as their replicas allow. This is exact,
//!    and copies nothing.
//!
//! **Invariant.** Planning again from the result changes nothing.

mod counts;
mod disks;
mod leaders;
mod placement;
#[cfg(test)]
mod tests;

use self::placement::Placement;

#[derive(Clone, Debug)]
pub struct Partition {
    /// The brokers that have it and may keep it, with the preferred leader first. A broker that is
    /// being drained is not among them.
    pub replicas: Vec<usize>,
    /// How many replicas it should have. This is at least 1, and at most the number of brokers.
    pub factor: usize,
    pub bytes: u64,
    pub freedom: Freedom,
}

/// What a plan may do to a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freedom {
    Any,
    /// It makes only the copies that the factor and the racks call for.
    NoExtraCopies,
    /// It stays as it is, and counts towards its brokers' load.
    Fixed,
}

/// The replicas that each partition should have, with the preferred leader first. `racks` holds
/// each broker's rack.
pub fn plan(racks: &[usize], partitions: &[Partition]) -> Vec<Vec<usize>> {
    let mut planned = partitions.to_vec();
    // A search that starts from the result may find what the first one missed, and the next run of
    // the tool would then move replicas again. Every repeat lowers the disks' excess, so they end.
    while let Some(placed) = place(racks, &planned) {
        for (partition, replicas) in planned.iter_mut().zip(placed) {
            partition.replicas = replicas;
        }
    }
    for (new, old) in planned.iter_mut().zip(partitions) {
        let position = |id: &usize| old.replicas.iter().position(|it| it == id);
        new.replicas.sort_by_key(|id| position(id).unwrap_or(usize::MAX));
    }
    leaders::even_out(racks.len(), partitions, &mut planned);
    planned.into_iter().map(|partition| partition.replicas).collect()
}

/// Meets the first three goals. `None` means that nothing has to move.
fn place(racks: &[usize], partitions: &[Partition]) -> Option<Vec<Vec<usize>>> {
    let mut placement = Placement::new(racks, partitions);
    let shares = disks::Shares::new(&placement);
    let has_changed = placement.meet_factors_and_racks() | counts::even_out(&mut placement);
    if !has_changed && shares.are_tolerated(&placement) {
        return None;
    }
    let placement = shares.improve(placement);
    (has_changed || placement.copied() > 0).then(|| placement.into_replicas())
}
