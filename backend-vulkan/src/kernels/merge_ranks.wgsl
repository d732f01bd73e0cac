{# A workgroup keeps the best of some lists that an indexer's last launch left. #}
{% include "division.wgsl" %}

fn run(group: vec3u, thread: u32) {
    let whole = division_of(group);
    if group.y >= whole.parts { return; }
    let first = group.y * whole.share;
    finish(thread, whole, group.y, whole.first_rank + first, min(whole.share, whole.items - first));
}
