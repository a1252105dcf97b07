//! The Rust side of `run.py`. For each line on stdin it streams one completion, and prints its tokens and seconds.

use std::error::Error;
use std::io;
use std::time::Instant;

use metainfer_core::{Engine, EngineOptions, Message, Request};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [model, precision, question, tokens] = &arguments[..] else {
        eprintln!("benches/streaming/run.py runs this");
        return Ok(());
    };
    let mut options = EngineOptions::from_env();
    options.precision = precision.parse()?;
    let engine = Engine::load(model, &options)?;
    for _ in io::stdin().lines() {
        let mut request = Request::chat([Message::user(question)]);
        request.max_tokens = Some(tokens.parse()?);
        request.sampling.temperature = Some(0.0);
        request.ignore_eos = true;
        let (start, mut count) = (Instant::now(), 0);
        for chunk in engine.generate(request)? {
            count += chunk?.tokens.len();
        }
        println!("{count} {}", start.elapsed().as_secs_f64());
    }
    Ok(())
}
