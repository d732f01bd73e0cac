//! What a model's file says about choosing tokens.

use plimsoll_gguf::{Array, FromValue, Header};

use crate::{Result, Sampling};

fn read<'a, T: FromValue<'a>>(header: &'a Header, name: &str) -> Result<Option<T>> {
    Ok(header.get(&format!("general.sampling.{name}")).map_err(plimsoll_text::Error::from)?)
}

/// A value outside its range means what it does in llama.cpp: the step is off, or the choice is greedy.
pub(super) fn apply(sampling: &mut Sampling, header: &Header) -> Result<()> {
    let numbers = [
        ("temp", &mut sampling.temperature, 1e3),
        ("top_p", &mut sampling.top_p, 1.0),
        ("min_p", &mut sampling.min_p, 1.0),
    ];
    for (name, setting, most) in numbers {
        *setting = read::<f32>(header, name)?.map_or(*setting, |value| value.clamp(0.0, most));
    }
    if let Some(penalty) = read::<f32>(header, "penalty_repeat")? {
        sampling.repeat_penalty = if penalty > 0.0 { penalty } else { 1.0 };
    }
    let counts =
        [("top_k", &mut sampling.top_k, 0), ("penalty_last_n", &mut sampling.penalty_window, usize::MAX)];
    for (name, setting, all) in counts {
        // Some writers store every setting as a float.
        *setting = read::<f32>(header, name)?
            .map_or(*setting, |count| if count < 0.0 { all } else { count as usize });
    }
    Ok(())
}

pub(super) fn unsupported(header: &Header) -> Vec<String> {
    let is_on = |name: &&str| matches!(read::<f32>(header, name), Ok(Some(value)) if value > 0.0);
    let has_order = matches!(read::<&str>(header, "sequence"), Ok(Some(order)) if !order.is_empty());
    let names =
        ["mirostat", "xtc_probability"].into_iter().filter(is_on).chain(has_order.then_some("sequence"));
    names.map(|name| format!("general.sampling.{name}")).collect()
}

/// The tokens that are never to be chosen, in order.
pub(crate) fn suppressed(header: &Header) -> Result<Vec<u32>> {
    let listed =
        header.get::<Array<'_>>("tokenizer.ggml.suppress_tokens").map_err(plimsoll_text::Error::from)?;
    let mut tokens =
        Vec::from_iter(listed.iter().flat_map(Array::iter).filter_map(|token| token.to::<u32>()));
    tokens.sort_unstable();
    tokens.dedup();
    Ok(tokens)
}
