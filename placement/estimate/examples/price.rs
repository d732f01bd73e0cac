//! Prices a model on the host: `price MODEL.gguf [-c 32768] [-ctk q8_0] ...`.

use std::error::Error;
use std::time::Instant;

use plimsoll_gguf::Gguf;
use plimsoll_placement::{Budget, Bytes, Device, HOST, Settings, place};

fn main() -> Result<(), Box<dyn Error>> {
    let mut args = std::env::args().skip(1);
    let model = Gguf::open(args.next().ok_or("name a GGUF file")?)?;
    let mut settings = Settings::default();
    while let Some(flag) = args.next() {
        settings.set(&flag, &args.next().ok_or("each flag needs a value")?)?;
    }
    let memory = Bytes::gib(4096);
    let request = settings.resolve(&[Device::host(memory)])?;

    let start = Instant::now();
    let table = plimsoll_estimate::tabulate(&model, &request)?;
    println!("priced {} tensors in {:.1?}", model.tensors().len(), start.elapsed());

    let placement = place(&table, &request, &[Budget::exactly(memory)]);
    let usage = placement.usage[HOST];
    println!("context  {}", placement.context);
    let rows = [("weights", usage.weights), ("kv", usage.kv), ("scratch", usage.scratch)];
    for (name, bytes) in rows.into_iter().chain([("unstaged", table.unstaged)]) {
        println!("{name:8} {:.2} MiB", bytes.0 as f64 / Bytes::mib(1).0 as f64);
    }
    Ok(())
}
