// For `testing.rs`. Several of the device's subgroups stand in for one of SUBGROUP lanes.
var<private> own_thread: u32;
var<workgroup> exchange: array<vec4f, THREADS>;

// A shuffle between two of the device's subgroups. Only teams reach that far, and a whole workgroup calls theirs at once.
fn exchanged(own: vec4f, distance: u32) -> vec4f {
    exchange[own_thread] = own;
    workgroupBarrier();
    let theirs = exchange[own_thread ^ distance];
    workgroupBarrier();
    return theirs;
}
