//! One stream on a card, through ROCm's runtime.

use std::ffi::{CString, c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::{Mutex, PoisonError};

use hip_sys::hiprt::hipDeviceAttribute_t::*;
use hip_sys::hiprt::{self, hipError_t, hipStream_t};
use plimsoll_backend_api::{Error, ErrorKind, Result};
use plimsoll_gpu_common::kernels::records::THREADS;
use plimsoll_gpu_common::kernels::{Clang, Module};
use plimsoll_gpu_common::{Driver, Handle, Launch, Pinned, Traits, store};

use crate::system::{self, call};

/// The runtime counts its major version in tens of millions. Graphs were not stable before the sixth.
const CAPTURING_RUNTIME: c_int = 60_000_000;

/// What lasts as long as the stream.
enum Owned {
    Event(Handle),
    /// With its image, which the runtime may go on reading.
    Module(Handle, #[allow(dead_code, reason = "it is only kept")] Vec<u8>),
}

pub(crate) struct Stream {
    device: c_int,
    stream: Handle,
    clang: Clang,
    architecture: String,
    traits: Traits,
    owned: Mutex<Vec<Owned>>,
}

/// Makes one call with the stream's card as the thread's.
macro_rules! within {
    ($stream:ident.$name:ident($($argument:expr),*)) => {
        system::enter($stream.device, || call!($name($($argument),*)))
    };
}

fn on_card(address: u64) -> *mut c_void {
    Handle(address as usize).pointer()
}

impl Stream {
    pub(crate) fn open(device: c_int) -> Result<Self> {
        let (clang, architecture, card) =
            (system::compiler()?, system::architecture(device)?, system::describe(device)?);
        let (mut version, mut stream) = (0, ptr::null_mut());
        call!(hipRuntimeGetVersion(&mut version))?;
        let traits = Traits {
            identity: format!(
                "{} {} {} {architecture} {version} {}",
                card.name, card.uuid, card.pci, clang.version
            ),
            multiprocessors: system::attribute(device, hipDeviceAttributeMultiprocessorCount)?,
            shared_bytes: 64 << 10,
            captures: version >= CAPTURING_RUNTIME,
            overlaps: false,
            context: Handle(device as usize),
        };
        system::enter(device, || call!(hipStreamCreateWithFlags(&mut stream, hiprt::hipStreamNonBlocking)))?;
        Ok(Self { device, stream: Handle::of(stream), clang, architecture, traits, owned: Mutex::default() })
    }

    fn raw(&self) -> hipStream_t {
        self.stream.pointer()
    }

    fn keep(&self, owned: Owned) {
        self.owned.lock().unwrap_or_else(PoisonError::into_inner).push(owned);
    }
}

impl Driver for Stream {
    fn traits(&self) -> &Traits {
        &self.traits
    }

    fn free_memory(&self) -> Result<u64> {
        Ok(system::memory(self.device)?.0)
    }

    fn alloc(&self, bytes: u64) -> Result<u64> {
        let mut start = ptr::null_mut();
        within!(self.hipMalloc(&mut start, bytes as usize)).map(|()| Handle::of(start).0 as u64).map_err(
            |error| {
                Error::new(error.kind(), format!("{bytes} bytes cannot be allocated: {error}"))
                    .with_native(error.native())
            },
        )
    }

    fn free(&self, address: u64) {
        let _ = within!(self.hipFree(on_card(address)));
    }

    fn alloc_pinned(&self, bytes: usize) -> Result<Pinned> {
        let (mut host, mut device) = (ptr::null_mut(), ptr::null_mut());
        within!(self.hipHostMalloc(
            &mut host,
            bytes,
            hiprt::hipHostMallocMapped | hiprt::hipHostMallocCoherent
        ))?;
        within!(self.hipHostGetDevicePointer(&mut device, host, 0))?;
        let host = NonNull::new(host.cast())
            .ok_or_else(|| Error::new(ErrorKind::DEVICE, "pinned memory is null"))?;
        Ok(Pinned { host, device: Handle::of(device).0 as u64 })
    }

    unsafe fn free_pinned(&self, memory: Pinned) {
        let _ = within!(self.hipHostFree(memory.host.as_ptr().cast()));
    }

    unsafe fn upload(&self, to: u64, from: NonNull<[u8]>) -> Result<()> {
        within!(self.hipMemcpyHtoDAsync(on_card(to), from.as_ptr().cast(), from.len(), self.raw()))
    }

    unsafe fn download(&self, to: NonNull<[u8]>, from: u64) -> Result<()> {
        within!(self.hipMemcpyDtoHAsync(to.as_ptr().cast(), on_card(from), to.len(), self.raw()))
    }

    fn copy(&self, to: u64, from: u64, bytes: u64) -> Result<()> {
        within!(self.hipMemcpyDtoDAsync(on_card(to), on_card(from), bytes as usize, self.raw()))
    }

    fn reach(&self, peer: Handle) -> Result<bool> {
        let (peer, mut allowed) = (peer.0 as c_int, 0);
        call!(hipDeviceCanAccessPeer(&mut allowed, self.device, peer))?;
        match (allowed != 0).then(|| within!(self.hipDeviceEnablePeerAccess(peer, 0))) {
            Some(Err(error)) if error.native() != hipError_t::hipErrorPeerAccessAlreadyEnabled as i64 => {
                Err(error)
            }
            _ => Ok(allowed != 0 || peer == self.device),
        }
    }

    fn copy_from_peer(&self, to: u64, peer: Handle, from: u64, bytes: u64) -> Result<()> {
        let (to, from, peer) = (on_card(to), on_card(from), peer.0 as c_int);
        within!(self.hipMemcpyPeerAsync(to, self.device, from, peer, bytes as usize, self.raw()))
    }

    fn event(&self) -> Result<Handle> {
        let mut event = ptr::null_mut();
        within!(self.hipEventCreateWithFlags(&mut event, hiprt::hipEventDisableTiming))?;
        self.keep(Owned::Event(Handle::of(event)));
        Ok(Handle::of(event))
    }

    fn record(&self, event: Handle) -> Result<()> {
        within!(self.hipEventRecord(event.pointer(), self.raw()))
    }

    fn follow(&self, event: Handle) -> Result<()> {
        within!(self.hipStreamWaitEvent(self.raw(), event.pointer(), 0))
    }

    fn wait_for(&self, event: Handle) -> Result<()> {
        within!(self.hipEventSynchronize(event.pointer()))
    }

    fn wait(&self) -> Result<()> {
        within!(self.hipStreamSynchronize(self.raw()))
    }

    fn load(&self, module: Module) -> Result<Vec<Handle>> {
        let target = format!("{} {}", self.architecture, self.clang.version);
        let image = store::compiled(module, &target, || self.clang.compile(module, &self.architecture, &[]))?;
        let mut loaded = ptr::null_mut();
        within!(self.hipModuleLoadData(&mut loaded, image.as_ptr().cast()))?;
        self.keep(Owned::Module(Handle::of(loaded), image));
        let functions = module.kernels().into_iter().map(|kernel| {
            let (name, mut function) =
                (CString::new(kernel.name()).expect("a name has no zero"), ptr::null_mut());
            within!(self.hipModuleGetFunction(&mut function, loaded, name.as_ptr()))
                .map(|()| Handle::of(function))
        });
        functions.collect()
    }

    fn launch(&self, function: Handle, launch: &Launch, _overlap: bool) -> Result<()> {
        let (function, [x, y, z], shared) = (function.pointer(), launch.grid, launch.shared_bytes);
        // The runtime copies the argument before it returns, in a capture too.
        let mut arguments = [launch.arguments.as_ptr().cast_mut().cast::<c_void>()];
        let (stream, arguments) = (self.raw(), arguments.as_mut_ptr());
        within!(self.hipModuleLaunchKernel(
            function,
            x,
            y,
            z,
            THREADS,
            1,
            1,
            shared,
            stream,
            arguments,
            ptr::null_mut()
        ))
    }

    fn begin_capture(&self) -> Result<()> {
        within!(
            self.hipStreamBeginCapture(
                self.raw(),
                hiprt::hipStreamCaptureMode::hipStreamCaptureModeThreadLocal
            )
        )
    }

    fn end_capture(&self) -> Result<Handle> {
        let (mut graph, mut ready) = (ptr::null_mut(), ptr::null_mut());
        within!(self.hipStreamEndCapture(self.raw(), &mut graph))?;
        let made = within!(self.hipGraphInstantiate(&mut ready, graph, ptr::null_mut(), ptr::null_mut(), 0));
        within!(self.hipGraphDestroy(graph)).and(made).map(|()| Handle::of(ready))
    }

    fn replay(&self, graph: Handle) -> Result<()> {
        within!(self.hipGraphLaunch(graph.pointer(), self.raw()))
    }

    fn free_graph(&self, graph: Handle) {
        let _ = within!(self.hipGraphExecDestroy(graph.pointer()));
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        for owned in std::mem::take(self.owned.get_mut().unwrap_or_else(PoisonError::into_inner)) {
            let _ = match owned {
                Owned::Event(event) => within!(self.hipEventDestroy(event.pointer())),
                Owned::Module(module, _) => within!(self.hipModuleUnload(module.pointer())),
            };
        }
        let _ = within!(self.hipStreamDestroy(self.raw()));
    }
}
