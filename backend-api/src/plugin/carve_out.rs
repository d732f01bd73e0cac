//! The memory that the firmware has set aside for an integrated GPU.

use std::fs;
use std::path::Path;

/// The bytes that the firmware has set aside for the integrated GPU at this PCI address, or 0 if that is unknown.
///
/// Only Linux's amdgpu driver says. A graphics API's heaps are no guide, since drivers add the host's memory to them.
pub fn carve_out(pci: &str) -> u64 {
    carve_out_under(Path::new("/sys/bus/pci/devices"), pci)
}

fn carve_out_under(devices: &Path, pci: &str) -> u64 {
    let text = fs::read_to_string(devices.join(pci.to_lowercase()).join("mem_info_vram_total"));
    text.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_read_from_the_drivers_file_and_is_otherwise_nothing() {
        let devices = tempfile::tempdir().unwrap();
        fs::create_dir(devices.path().join("0000:c5:00.0")).unwrap();
        fs::write(devices.path().join("0000:c5:00.0/mem_info_vram_total"), "103079215104\n").unwrap();
        let found = ["0000:C5:00.0", "0000:00:02.0", ""].map(|pci| carve_out_under(devices.path(), pci));
        assert_eq!(found, [96 << 30, 0, 0]);
    }
}
