//! Gives what is left of the host's memory to streamed experts.

use crate::ledger::{Ledger, read_time};
use crate::{Bytes, HOST, Usage};

/// The rate at which a missing expert is taken to be read from the file.
const FILE_BANDWIDTH: Bytes = Bytes(2_000_000_000);

impl Ledger<'_> {
    /// The slots of each class, and the picoseconds that a token spends on misses. `usage`, which has the fewest
    /// slots that work, gains the others.
    ///
    /// Every class gets the same share of the experts that it lacks, and so about the same rate of hits.
    pub(crate) fn fill_slots(&self, choices: &[usize], context: u32, usage: &mut [Usage]) -> (Vec<u32>, u64) {
        let classes = &self.table.slot_classes;
        let mut tensors = vec![0u64; classes.len()];
        for (stage, &choice) in choices.iter().enumerate() {
            self.charge(stage, choice, HOST).streamed.iter().for_each(|&class| tensors[class] += 1);
        }
        let mut slots: Vec<u32> = self.least_slots(self.loads(choices, context)[HOST]).collect();
        let all = |class: usize| tensors[class] * u64::from(classes[class].experts);
        let lacking: Vec<u64> =
            (0..classes.len()).map(|class| all(class).saturating_sub(slots[class].into())).collect();
        let wanted: Bytes = classes.iter().zip(&lacking).map(|(class, &count)| class.slot * count).sum();
        let room = (self.budgets[HOST].ease - self.need(usage, HOST)).min(wanted);

        let mut time = 0u64;
        for (index, class) in classes.iter().enumerate() {
            let missing = Bytes(lacking[index]).share((wanted - room).0, wanted.0).0;
            let extra = lacking[index] - missing;
            slots[index] += extra as u32;
            usage[HOST].weights += class.slot * extra;
            let read = (class.slot * tensors[index] * class.used.into()).share(missing, all(index));
            time = time.saturating_add(read_time(read, FILE_BANDWIDTH));
        }
        (slots, time)
    }
}
