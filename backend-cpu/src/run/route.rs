//! The MoE router's top-k for one token.

use plimsoll_backend_api::graph::Op;

use super::{Choice, Frame, sigmoid, softplus};

/// Fills `best` with the highest scores, the earlier first in a tie. The order is total, so the result is distinct
/// entries even among NaNs.
fn rank(scores: impl Iterator<Item = (usize, f32)>, best: &mut [Choice]) {
    for (seen, (index, score)) in scores.enumerate() {
        let held = seen.min(best.len());
        let place = best[..held].partition_point(|other| other.weight.total_cmp(&score).is_ge());
        if place < best.len() {
            best.copy_within(place..held.min(best.len() - 1), place + 1);
            best[place] = Choice { expert: index as u32, weight: score };
        }
    }
}

impl Frame<'_> {
    pub(super) fn choose(&self, op: &Op, row: usize, choices: &mut [Choice]) {
        match *op {
            Op::Route { logits, .. } => self.route(op, self.row(logits, row), choices),
            Op::SoftplusRoute { logits, normalize, bias, offsets, .. } => {
                let logits = self.row(logits, row);
                let biases = [bias.map(|id| self.floats(id)), offsets.map(|id| self.row(id, row))];
                let weight = |expert: usize| softplus(logits[expert]).sqrt();
                let score = |expert: usize| {
                    biases.iter().flatten().fold(weight(expert), |sum, all| sum + all[expert])
                };
                rank((0..logits.len()).map(score).enumerate(), choices);
                choices.iter_mut().for_each(|choice| choice.weight = weight(choice.expert as usize));
                let total = if normalize { choices.iter().map(|choice| choice.weight).sum() } else { 1.0 };
                choices.iter_mut().for_each(|choice| choice.weight /= total);
            }
            _ => (0..).zip(choices).for_each(|(expert, choice)| *choice = Choice { expert, weight: 1.0 }),
        }
    }

    fn route(&self, op: &Op, logits: &[f32], choices: &mut [Choice]) {
        const NONE: Choice = Choice { expert: 0, weight: 0.0 };
        let Op::Route { normalize, sigmoid: by_sigmoid, bias, gains, groups, groups_used, .. } = *op else {
            unreachable!()
        };
        let max = logits.iter().copied().fold(f32::MIN, f32::max);
        let weight =
            |expert: usize| if by_sigmoid { sigmoid(logits[expert]) } else { (logits[expert] - max).exp() };
        let score = |expert: usize| (expert, weight(expert) + bias.map_or(0.0, |id| self.floats(id)[expert]));

        if groups == groups_used && bias.is_none() {
            // Weights rise with their logits, so only those of the chosen are worked out.
            rank(logits.iter().copied().enumerate(), choices);
        } else {
            let size = logits.len() / groups as usize;
            let members = |group: usize| (group * size..(group + 1) * size).map(score);
            let best_two = |group: usize| {
                let mut two = [NONE; 2];
                rank(members(group), &mut two);
                (group, two[0].weight + two[1].weight)
            };
            let open = &mut [NONE; 64][..groups_used as usize];
            rank((0..groups as usize).map(best_two), open);
            open.sort_unstable_by_key(|group| group.expert);
            rank(open.iter().flat_map(|group| members(group.expert as usize)), choices);
        }

        choices.iter_mut().for_each(|choice| choice.weight = weight(choice.expert as usize));
        let total: f32 = match (normalize, by_sigmoid) {
            (true, _) => choices.iter().map(|choice| choice.weight).sum(),
            (false, true) => 1.0,
            (false, false) => (0..logits.len()).map(weight).sum(),
        };
        for choice in choices {
            choice.weight *= gains.map_or(1.0, |id| self.floats(id)[choice.expert as usize]) / total;
        }
    }
}
