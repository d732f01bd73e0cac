//! Says in words what the bytes of a loaded model's KV cache depend on, apart from its weights.

use plimsoll_guard::Admitted;
use plimsoll_placement::Companion;

use crate::exec::executor::Executor;
use crate::plan::component::Component;
use crate::plan::layout::Layout;

/// Two loads of one file with equal formats can use each other's pages and checkpoints. The context, the number of
/// sequences and the budgets are no part of it. A page's layout is its backend's own, so each buffer's backend is.
pub(super) fn cache_format(admitted: &Admitted<Layout>, executors: &[Executor]) -> String {
    let request = admitted.request();
    let mut lines = vec![
        format!("engine {}", env!("CARGO_PKG_VERSION")),
        format!("{} keys, {} values", request.cache_type_k, request.cache_type_v),
        format!("{:?}", request.metadata),
    ];
    lines.extend(request.adapters.iter().map(|lora| format!("an adapter at {}", lora.scale)));
    // Nothing of a draft model's or a projector's is kept.
    let is_kept = |own: &Component| matches!(own.kind, None | Some(Companion::Mtp)) || own.head.is_some();
    for (executor, _) in executors.iter().zip(&admitted.priced().components).filter(|(_, own)| is_kept(own)) {
        lines.push(format!("{:?}", executor.kind));
        for cache in &executor.caches {
            let target = &admitted.priced().targets[cache.start.0];
            let backend = [target.plugin.name(), target.plugin.version(), &target.profile];
            lines.push(format!("{backend:?}, pool {:?}, {} bytes", cache.pool, cache.unit));
        }
    }
    lines.join("\n")
}
