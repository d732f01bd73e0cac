//! What backend authors rely on: the conformance suite, the extensions, and the check of whole models.

mod agreement;
mod conformance;
mod extensions;

use plimsoll_backend_api::host::Plugin;

/// The plugin that makes the mistake which its profile names.
fn faulty() -> Plugin {
    Plugin::load(&std::env::current_exe().unwrap().with_file_name("libplimsoll_backend_faulty.so")).unwrap()
}
