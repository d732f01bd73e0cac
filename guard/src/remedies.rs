//! Changes that would make a refused load fit. Each is applied as its flags, and judged as the load itself was.

use plimsoll_placement::{CacheType, HostMemory, Request, Settings, SettingsError, Streaming, Table};

use crate::verdict::{Judge, Trial};
use crate::{Priced, Remedy};

type Flags = Vec<(&'static str, String)>;

/// The remedies, the least costly first.
pub(crate) fn find<T, E, F>(judge: &Judge<'_, F>, settings: &Settings, refused: &Trial<'_>) -> Vec<Remedy>
where
    T: Priced,
    E: From<SettingsError>,
    F: Fn(&Request) -> Result<T, E>,
{
    let Trial { request, table, placement, .. } = refused;
    let with = |flags: &Flags| {
        let mut changed = settings.clone();
        flags.iter().try_for_each(|(flag, value)| changed.set(flag, value)).ok()?;
        judge.price(&changed).ok()
    };
    let mut remedies = Vec::new();
    let mut offer = |flags: Flags, cost: String| {
        let Some((request, priced)) = with(&flags) else { return false };
        let trial = judge.trial(&request, priced.table());
        let fits = trial.refusal().is_none();
        if fits {
            let args = flags.into_iter().flat_map(|(flag, value)| [flag.into(), value]).collect();
            let Trial { placement, .. } = trial;
            let cost = cost.replace("{speed}", &format!("about {:.1} tokens/s", placement.generate_tps));
            remedies.push(Remedy { args, cost });
        }
        fits
    };
    // Layers, experts and the context are not part of the prices, so these searches need no new table.
    let fits_with = |change: &dyn Fn(&mut Request)| {
        let mut changed = (*request).clone();
        change(&mut changed);
        judge.trial(&changed, table).placement.over.is_none()
    };
    let shorter = |request: &Request, table: &Table| {
        judge
            .trial(request, table)
            .longest_context(placement.context)
            .filter(|&context| context < placement.context)
    };
    let mut found = false;

    if request.host_memory == HostMemory::Pinned {
        found |= offer(vec![("--host-memory", "auto".into())], "the weights can be paged out".into());
    }
    if let Some(context) = shorter(request, table) {
        found |= offer(
            vec![("-c", context.to_string())],
            format!("a context of {context} tokens, not {}", placement.context),
        );
    }
    let wide = |kind: CacheType| matches!(kind, CacheType::F16 | CacheType::F32);
    let narrow = [("-ctk", request.cache_type_k), ("-ctv", request.cache_type_v)]
        .into_iter()
        .filter(|&(_, kind)| wide(kind));
    let quantized: Flags = narrow.map(|(flag, _)| (flag, "q8_0".into())).collect();
    found |= offer(quantized.clone(), "a slightly less exact KV cache".into());
    let small: Flags = vec![("-ub", request.ubatch.min(64).to_string())];
    found |= offer(small.clone(), "slower prompts".into());

    if let Some(layers) = request.layers {
        let mut counts = request.cpu_moe.saturating_add(1)..=table.moe_layers() as u32;
        if let Some(count) = counts.find(|&count| fits_with(&|changed| changed.cpu_moe = count)) {
            found |= offer(
                vec![("-ncmoe", count.to_string())],
                format!("the experts of {count} layers on the host, at {{speed}}"),
            );
        }
        let all = table.stages().len() as u32 - 1;
        if let Some(count) =
            (0..layers.min(all)).rev().find(|&count| fits_with(&|changed| changed.layers = Some(count)))
        {
            found |= offer(
                vec![("-ngl", count.to_string())],
                format!("{count} of {all} layers on GPUs, at {{speed}}"),
            );
        }
        if !found {
            found |= offer(
                vec![("-ngl", "auto".into()), ("-fit", "on".into())],
                "the planner's choice of layers, at {speed}".into(),
            );
        }
    }
    let streamed: Flags = vec![("--stream-experts", "on".into())];
    let can_stream = request.streaming != Streaming::On && table.moe_layers() > 0;
    if can_stream {
        found |= offer(streamed.clone(), "experts read from the file as they are needed, at {speed}".into());
    }

    // Where no one change is enough, several together may be.
    let mut bundles = vec![
        (small.clone(), "slower prompts"),
        ([small.clone(), quantized].concat(), "slower prompts, a q8_0 KV cache"),
    ];
    bundles.extend(can_stream.then(|| ([small, streamed].concat(), "slower prompts, streamed experts")));
    for (mut flags, cost) in bundles {
        let Some((request, priced)) = with(&flags).filter(|_| !found) else { continue };
        let context = shorter(&request, priced.table());
        flags.extend(context.map(|context| ("-c", context.to_string())));
        found =
            offer(flags, format!("{cost} and a context of {} tokens", context.unwrap_or(placement.context)));
    }
    remedies
}
