//! For the host: finding plugins, and a safe face on their tables.

mod device;
mod extensions;
mod loader;

use std::ffi::c_void;
use std::fmt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::Arc;

pub use device::{Device, HostMemory};
pub use loader::{LoadError, Plugins, Skipped};

use crate::abi::{self, RootRef};
use crate::error::ensure;
use crate::graph::{Graph, wire};
use crate::{DeviceInfo, Extension, Limits, Result, Table, WeightLayout};

/// A loaded backend. Clones are cheap, and its code stays loaded until the process ends.
#[derive(Clone)]
pub struct Plugin(Arc<Loaded>);

struct Loaded {
    root: RootRef,
    info: abi::Info,
    path: Option<PathBuf>,
}

impl Plugin {
    /// A backend that is linked in.
    pub fn built_in(table: Table) -> Self {
        Self::new(table.0, None)
    }

    fn new(root: RootRef, path: Option<PathBuf>) -> Self {
        Self(Arc::new(Loaded { root, info: root.info()(), path }))
    }

    /// The backend's name, such as `cpu`.
    pub fn name(&self) -> &str {
        self.0.info.name.as_str()
    }

    /// The backend's own version.
    pub fn version(&self) -> &str {
        self.0.info.version.as_str()
    }

    /// The file that it came from; `None` for a built-in.
    pub fn path(&self) -> Option<&Path> {
        self.0.path.as_deref()
    }

    /// Profiles that can be planned for without the device at hand, the most usual first.
    pub fn profiles(&self) -> Result<Vec<String>> {
        Ok(self.0.root.profiles()().into_result()?.into_iter().map(Into::into).collect())
    }

    /// Whether every op of `graph` can run; if not, an `UNSUPPORTED` error that says why.
    pub fn supports(&self, profile: &str, graph: &Graph) -> Result<()> {
        self.0.root.supports()(profile.into(), wire::encode(graph).as_slice().into()).into()
    }

    /// Chooses kernels and sizes for `graph`. It is pure, and needs no driver.
    pub fn lower(&self, profile: &str, graph: &Graph, limits: &Limits) -> Result<Lowered> {
        let records = wire::encode(graph);
        let inner = self.0.root.lower()(profile.into(), records.as_slice().into(), limits).into_result()?;
        let complete =
            inner.weights.len() == graph.weights().len() && inner.caches.len() == graph.caches().len();
        ensure!(complete && inner.granule > 0, "the {} backend did not size the whole graph", self.name());
        Ok(Lowered { plugin: self.clone(), inner })
    }

    /// Whether the backend offers an optional call. [`Device`]'s methods work either way.
    pub fn has(&self, extension: Extension) -> bool {
        self.extension(extension.id()).is_some()
    }

    /// The table of a numbered extension, if the backend has it.
    pub fn extension(&self, id: u32) -> Option<NonNull<c_void>> {
        NonNull::new(self.0.root.extension()(id).cast_mut())
    }

    /// The devices, with their free memory as of now. This is the first call that touches a driver.
    pub fn devices(&self) -> Result<Vec<DeviceInfo>> {
        Ok(self.0.root.devices()().into_result()?.into_iter().map(Into::into).collect())
    }

    /// Opens the device called `id`, for graphs lowered with `profile` and at least `threads` threads.
    pub fn open(&self, id: &str, profile: &str, threads: u32) -> Result<Device> {
        let handle = self.0.root.open()(id.into(), profile.into(), threads).into_result()?;
        Ok(Device::new(self.clone(), handle))
    }
}

impl fmt::Debug for Plugin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plugin({} {}, {:?})", self.name(), self.version(), self.path())
    }
}

/// A graph's sizes and kernels on one backend. [`Device::bind`] takes this same object, any number of times.
pub struct Lowered {
    plugin: Plugin,
    inner: abi::Lowered,
}

impl Lowered {
    /// The bytes of working memory for any step within the limits.
    pub fn scratch_bytes(&self) -> u64 {
        self.inner.scratch
    }

    /// The multiple to which the device rounds an allocation.
    pub fn granule(&self) -> u64 {
        self.inner.granule
    }

    /// How each of the graph's weights is held.
    pub fn weights(&self) -> &[WeightLayout] {
        &self.inner.weights
    }

    /// For each of the graph's caches, the size of one page or of one sequence's state.
    pub fn cache_unit_bytes(&self) -> &[u64] {
        &self.inner.caches
    }
}

impl fmt::Debug for Lowered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lowered({}, {} bytes of scratch)", self.plugin.name(), self.inner.scratch)
    }
}
