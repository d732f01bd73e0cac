//! The kernels: WGSL, as Jinja templates that are filled in and compiled to SPIR-V when they are first needed.

mod mend;

use std::collections::BTreeMap;
use std::error::Error as _;
use std::sync::LazyLock;

use minijinja::{Environment, UndefinedBehavior, Value};
use naga::back::spv;
use naga::valid::{Capabilities, SubgroupOperationSet, ValidationFlags, Validator};
use plimsoll_backend_api::{Error, ErrorKind, Result};

macro_rules! sources {
    ($($name:literal)*) => { [$((concat!($name, ".wgsl"), include_str!(concat!($name, ".wgsl")))),*] };
}

static TEMPLATES: LazyLock<Result<Environment<'static>, minijinja::Error>> = LazyLock::new(|| {
    let sources = sources! {
        "prelude" "functions" "team" "step" "rows" "norm" "embed" "route" "groups" "convolve" "delta" "argmax"
        "product" "vectors" "columns" "matvec" "staged" "matrices" "tile" "matmul" "cooperative" "prepare" "kv" "store" "attending" "attention" "flash" "merge"
        "unpack/mod" "unpack/small_block" "unpack/super_block" "unpack/lookup" "unpack/grid" "unpack/ternary"
    };
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_trim_blocks(true);
    sources.into_iter().try_for_each(|(name, source)| environment.add_template(name, source))?;
    Ok(environment)
});

/// A template's variables. Launches that agree in them share a pipeline.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Kernel(pub(crate) BTreeMap<&'static str, Value>);

impl Kernel {
    /// Whether it has to run in full subgroups.
    pub(crate) fn uses_subgroups(&self) -> bool {
        self.0["subgroup"] > Value::from(1)
    }

    pub(crate) fn spirv(&self) -> Result<Vec<u32>> {
        let failed = |reason: String| {
            Error::new(
                ErrorKind::DEVICE,
                format!("the kernel {} does not compile: {reason}", self.0["kernel"]),
            )
        };
        let templates = TEMPLATES.as_ref().map_err(|error| failed(error.to_string()))?;
        let rendered = templates.get_template("prelude.wgsl").and_then(|prelude| prelude.render(&self.0));
        let source = rendered.map_err(|error| {
            let cause = std::iter::successors(error.source(), |&cause| cause.source()).last();
            failed(cause.unwrap_or(&error).to_string())
        })?;
        let mut module =
            naga::front::wgsl::parse_str(&source).map_err(|error| failed(error.emit_to_string(&source)))?;
        naga::compact::compact(&mut module, naga::compact::KeepUnused::No);
        // An operand's views share its bindings, which Vulkan allows and WebGPU does not. And naga cannot
        // tell that what a whole workgroup reads from one address is uniform.
        let flags =
            ValidationFlags::all() - ValidationFlags::BINDINGS - ValidationFlags::CONTROL_FLOW_UNIFORMITY;
        let info = Validator::new(flags, Capabilities::all())
            .subgroup_operations(SubgroupOperationSet::all())
            .validate(&module)
            .map_err(|error| failed(error.emit_to_string(&source)))?;
        // The kernels keep their indices in bounds, set what they read, and divide by no zero.
        let options = spv::Options {
            lang_version: (1, 5),
            flags: spv::WriterFlags::empty(),
            zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
            force_loop_bounding: false,
            emit_int_div_checks: false,
            use_storage_input_output_16: false,
            ..Default::default()
        };
        let code =
            spv::write_vec(&module, &info, &options, None).map_err(|error| failed(error.to_string()))?;
        Ok(mend::mended(&code))
    }
}
