//! The rules that the ABI's entries enforce, and the parts of it that later work depends on.

use std::sync::Arc;

use plimsoll_backend_api::graph::{Cache, Element, Op, RowCount, Shape, Weight};
use plimsoll_backend_api::{Encoding, ErrorKind, Limits, NO_SLOT, Result, Rows, Span, Step};
use plimsoll_tests::{encode, noise};

use crate::{Case, cpu};

const ONE: [Span; 1] = [Span { sequence: 0, position: 0, len: 1 }];
const STEP: Step<'static> = Step { tokens: &[0], spans: &ONE, outputs: &[], pages: &[] };

#[track_caller]
fn assert_fails<T>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.err().expect("an error");
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

#[test]
fn a_sealed_device_allocates_nothing_until_it_is_reopened() {
    let mut device = cpu().open("CPU", "portable", 1).unwrap();
    let (first, _) = (device.alloc(1000).unwrap(), device.alloc(24).unwrap());
    device.seal().unwrap();
    assert_fails(device.alloc(1), ErrorKind::SEALED, "sealed");
    device.free(first).unwrap();
    device.reopen().unwrap();
    device.alloc(100).unwrap();
    let memory = device.memory().unwrap();
    assert_eq!((memory.allocated, memory.peak), (124, 1024));
    assert_fails(device.free(first), ErrorKind::INVALID, "does not exist");
    assert_fails(device.alloc(u64::MAX / 2), ErrorKind::OUT_OF_MEMORY, "cannot be allocated");
}

fn attention() -> Case {
    let mut case = Case::new();
    let table = case.weight(Weight::table(Encoding::F32, 8, 13));
    let x = case.op(Op::Embed { table, scale: 1.0 });
    let keys = case.graph.cache(Cache::paged(0, Encoding::F16, 1, 8)).unwrap();
    case.output(Op::Attention {
        q: x,
        k: Some(x),
        v: None,
        keys,
        values: None,
        value_size: 8,
        scale: 1.0,
        window: None,
        sinks: None,
        ahead: None,
    });
    case
}

#[test]
fn a_step_that_would_leave_its_buffers_is_refused() {
    let mut rig = attention().rig("portable", 2, 1);
    let span = |sequence, position, len| Span { sequence, position, len };
    assert_fails(rig.submit(&[13], &ONE, &[]), ErrorKind::INVALID, "token id");
    assert_fails(rig.submit(&[0; 3], &[span(0, 0, 3)], &[]), ErrorKind::INVALID, "past the limit");
    assert_fails(rig.submit(&[0; 2], &ONE, &[]), ErrorKind::INVALID, "cover 1 tokens of 2");
    assert_fails(rig.submit(&[0], &ONE, &[1]), ErrorKind::INVALID, "output");
    assert_fails(rig.submit(&[0], &[span(3, 0, 1)], &[]), ErrorKind::INVALID, "no such sequence");
    assert_fails(rig.submit(&[0; 2], &[span(1, 0, 1), span(1, 1, 1)], &[]), ErrorKind::INVALID, "two spans");
    assert_fails(rig.submit(&[0], &[span(0, 640, 1)], &[]), ErrorKind::INVALID, "lacks a page");
    let foreign = Step { pages: &[60], ..STEP };
    assert_fails(rig.device.submit(&[rig.program], &foreign), ErrorKind::INVALID, "lacks a page");
    rig.submit(&[12], &ONE, &[0]).unwrap();
}

#[test]
fn bindings_must_fit_be_aligned_and_not_overlap() {
    let case = attention();
    let mut rig = case.rig("portable", 2, 1);
    let mut bind = |change: &dyn Fn(&mut plimsoll_backend_api::Bindings<_>)| {
        let mut bindings = rig.bindings.clone();
        change(&mut bindings);
        rig.device.bind(&rig.lowered, &bindings)
    };
    assert_fails(bind(&|b| b.cache_units[0] += 1), ErrorKind::INVALID, "do not fit");
    assert_fails(bind(&|b| b.outputs[0].offset = 4), ErrorKind::INVALID, "not aligned");
    assert_fails(bind(&|b| b.outputs[0] = b.scratch), ErrorKind::INVALID, "overlaps");
    assert_fails(bind(&|b| b.weights.clear()), ErrorKind::INVALID, "0 weights are bound");
    let other = case.rig("portable", 2, 1);
    assert_fails(rig.device.bind(&other.lowered, &rig.bindings), ErrorKind::INVALID, "another plugin");
}

#[test]
fn a_cache_can_be_replaced_while_the_weights_stay() {
    let mut rig = attention().rig("portable", 2, 1);
    let step = Step { pages: &[0], ..STEP };
    let mut results = [[0; 32]; 2];
    for result in &mut results {
        rig.device.free(rig.bindings.caches[0].buffer).unwrap();
        assert_fails(rig.device.submit(&[rig.program], &step), ErrorKind::INVALID, "not bound");
        rig.device.reopen().unwrap();
        rig.bindings.caches[0] = rig.device.alloc(rig.lowered.cache_unit_bytes()[0]).unwrap().at(0);
        rig.bindings.cache_units[0] = 1;
        rig.program = rig.device.bind(&rig.lowered, &rig.bindings).unwrap();
        rig.device.submit(&[rig.program], &step).unwrap();
        rig.device.read(rig.bindings.outputs[0], result).unwrap();
    }
    assert!(results[0] == results[1] && plimsoll_tests::floats(&results[0]).iter().all(|x| x.abs() < 1.0));
}

#[test]
fn a_slot_can_be_refilled_after_the_seal() {
    let mut case = Case::new();
    let x = case.input(32);
    let choices =
        case.graph.input(Shape { rows: RowCount::Tokens, width: 1, element: Element::Choice }).unwrap();
    let spec = Weight::routed(Encoding::Q8_0, 32, 9, 2);
    let weight = case.weight(spec);
    case.output(Op::ExpertMatMul { x, choices, weight, bias: None });
    let mut rig = case.rig("portable", 1, 1);
    let inputs = |expert: u32| [vec![1.0; 32], vec![f32::from_bits(expert), 1.0]];
    let expected = rig.run(&STEP, &inputs(0)).unwrap();
    assert_ne!(rig.run(&STEP, &inputs(1)).unwrap(), expected);
    assert_fails(rig.run(&STEP, &inputs(2)), ErrorKind::INVALID, "expert 2 was chosen");

    let (table, slots) = (rig.bindings.slot_tables[0], rig.bindings.weights[0]);
    rig.device.write(table, bytemuck::cast_slice(&[NO_SLOT, NO_SLOT])).unwrap();
    assert_fails(rig.run(&STEP, &inputs(0)), ErrorKind::INVALID, "in no slot");
    let rows = Rows { slot: 0, first: 0, count: 9, stride: 34, bytes: &case.weights[0][..9 * 34] };
    rig.device.load_weight(&spec, slots, &rows).unwrap();
    rig.device.write(table, bytemuck::cast_slice(&[0, NO_SLOT])).unwrap();
    assert_eq!(rig.run(&STEP, &inputs(0)).unwrap(), expected);
    assert_fails(
        rig.device.load_weight(&spec, slots, &Rows { slot: 2, ..rows }),
        ErrorKind::INVALID,
        "do not fit",
    );
    assert_fails(
        rig.device.load_weight(&spec, slots, &Rows { stride: 35, ..rows }),
        ErrorKind::INVALID,
        "too short",
    );
}

#[test]
fn imported_memory_is_never_written() {
    let mut device = cpu().open("CPU", "portable", 1).unwrap();
    let memory = Arc::new(encode(Encoding::F32, &noise(&mut fastrand::Rng::with_seed(1), 64, 1.0)));
    let start = memory.as_ptr().align_offset(32);
    let buffer = device.import(memory.clone(), start..start + 64).unwrap();
    let mut bytes = [0; 64];
    device.read(buffer.at(0), &mut bytes).unwrap();
    assert_eq!(bytes, memory[start..start + 64]);
    assert_fails(device.write(buffer.at(0), &[0]), ErrorKind::INVALID, "imported");
    assert_fails(device.import(memory, start + 4..start + 8), ErrorKind::INVALID, "aligned");
}

#[test]
fn an_encoding_without_a_kernel_is_unsupported() {
    let mut case = Case::new();
    let (x, weight) = (case.input(256), case.graph.weight(Weight::matrix(Encoding::Q8_K, 256, 8)).unwrap());
    case.output(Op::MatMul { x, weight, scale: 1.0, bias: None });
    assert_fails(cpu().supports("avx2", &case.graph), ErrorKind::UNSUPPORTED, "Q8_K");
    let limits = Limits { tokens: 1, outputs: 1, sequences: 1, threads: 1 };
    assert_fails(cpu().lower("avx2", &case.graph, &limits), ErrorKind::UNSUPPORTED, "Q8_K");
    assert_eq!(cpu().extension(1), None);
}
