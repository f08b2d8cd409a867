//! Where the latest batches lie, so that a reader who keeps up costs no system call.

use std::collections::VecDeque;
use std::ops::Range;

use zurau_wire::ids::Offset;

const MOST_BATCHES: usize = 512;
/// After this long, the kernel may have dropped a batch from the page cache.
const WARM_SECONDS: u32 = 60;

/// The end of the active segment.
pub struct Tail {
    /// The offset and the position at which the remembered batches begin.
    start: (Offset, u64),
    batches: VecDeque<Recent>,
}

struct Recent {
    next_offset: Offset,
    end_position: u32,
    appended_second: u32,
}

impl Tail {
    pub fn new(offset: Offset, position: u64) -> Self {
        Self { start: (offset, position), batches: VecDeque::new() }
    }

    pub fn push(&mut self, next_offset: Offset, end_position: u64, now_ms: i64) {
        if self.batches.len() == MOST_BATCHES {
            self.forget_oldest();
        }
        let (end_position, appended_second) = (end_position as u32, (now_ms / 1000) as u32);
        self.batches.push_back(Recent { next_offset, end_position, appended_second });
    }

    /// Forgets the batches that may have gone cold, and gives back their memory.
    pub fn cool(&mut self, now_ms: i64) {
        let horizon = ((now_ms / 1000) as u32).saturating_sub(WARM_SECONDS);
        while self.batches.front().is_some_and(|oldest| oldest.appended_second < horizon) {
            self.forget_oldest();
        }
        self.batches.shrink_to_fit();
    }

    fn forget_oldest(&mut self) {
        if let Some(oldest) = self.batches.pop_front() {
            self.start = (oldest.next_offset, oldest.end_position.into());
        }
    }

    /// The positions of the whole batches that answer a read of `offsets`, and the offset that
    /// follows them. `None` if the read starts before the tail.
    pub fn locate(
        &self,
        offsets: Range<Offset>,
        max_bytes: u64,
        at_least_one: bool,
    ) -> Option<(Range<u64>, Offset)> {
        if offsets.start < self.start.0 {
            return None;
        }
        let boundary = |batches_before: usize| match batches_before.checked_sub(1) {
            Some(last) => (self.batches[last].next_offset, self.batches[last].end_position.into()),
            None => self.start,
        };
        let first = self.batches.partition_point(|batch| batch.next_offset <= offsets.start);
        let (_, position) = boundary(first);
        let limit = position.saturating_add(max_bytes);
        let fitting = self.batches.partition_point(|batch| u64::from(batch.end_position) <= limit);
        let visible = self.batches.partition_point(|batch| batch.next_offset <= offsets.end);
        let (next_offset, end) =
            boundary(fitting.max(first + usize::from(at_least_one)).min(visible));
        Some((position..end, next_offset))
    }
}
