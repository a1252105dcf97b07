//! `metainfer serve --engine`: runs an agent-generated server.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use clap::Args;
use metainfer_download::HubOptions;
use metainfer_engine::LoadError;
use metainfer_knowledge::{Source, Workspace, race};
use metainfer_learning::evolution::{LearnError, WrittenServer};
use metainfer_learning::gates::GateOptions;
use metainfer_learning::sandbox::Sandbox;
use metainfer_learning::setup;
use metainfer_server::{ServerError, ServerOptions, check_relayed_request};
use serde_json::json;

use crate::knowledge::export::{find_winning_server, resolve_target};
use crate::model::{Model, locate_model};
use crate::output::Output;
use crate::signals;

const MAX_HEAD_BYTES: u64 = 64 << 10;
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Args)]
#[command(next_help_heading = "Generated server")]
pub struct GeneratedServerFlags {
    /// Run the server that won this model's race, or the one in DIR, instead of the built-in engine
    #[arg(long, value_name = "DIR", num_args = 0..=1)]
    #[arg(conflicts_with_all = ["config", "host", "api_key", "allow_keyless", "allowed_hosts", "cors", "system", "stop"])]
    #[arg(conflicts_with_all = ["max_body_bytes", "max_connections", "system_prompt", "max_output_tokens"])]
    pub engine: Option<Option<PathBuf>>,
    /// The digest of the source that you reviewed. Required to run the server
    #[arg(long, value_name = "DIGEST", requires = "engine")]
    approve: Option<String>,
    /// The server's sandbox: auto, bubblewrap, landlock or off
    #[arg(long, default_value_t, value_name = "KIND", requires = "engine")]
    sandbox: Sandbox,
    /// The Python passed to the server as $PYTHON, or its directory [default: PYTHON_PATH]
    #[arg(long, value_name = "PATH", requires = "engine")]
    python: Option<PathBuf>,
}

impl GeneratedServerFlags {
    pub fn serve(self, model: &Model, server: &ServerOptions, output: Output) -> Result<()> {
        if server.api_key.is_some() {
            bail!("METAINFER_API_KEY is set, and a generated server checks no key; unset it to serve without one");
        }
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, server.port)).map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => {
                anyhow!("port {} on 127.0.0.1 is in use; choose another with --port", server.port)
            }
            _ => anyhow!("cannot listen on port {}: {error}", server.port),
        })?;
        let (workspace, mut options) = (model.workspace.open_optional()?, GateOptions::default());
        options.engine = model.flags.resolve();
        options.sandbox = self.sandbox;
        options.workspace = workspace.as_ref().map(|workspace| workspace.folder().into());
        options.python = setup::resolve_python(self.python, workspace.as_ref())?;
        let (source, review_hint) = match self.engine.flatten() {
            Some(path) => (Source::read(&path)?, format!("Read {}", path.display())),
            None => {
                let (_, source) = find_winning_server(workspace.as_ref(), &model.name, &options.engine.hub)?;
                (source, "Read it with `metainfer knowledge export MODEL DIR`".into())
            }
        };
        if source.text("serve.sh").is_none() {
            bail!("the server has no serve.sh");
        }

        let directory = locate_model(&model.name, &options.engine.hub)?;
        let stop = signals::stop_on_signal()?;
        let running =
            match WrittenServer::start(&source, &self.approve.unwrap_or_default(), &directory, &options, &stop) {
                Err(_) if stop.is_stopped() => return Ok(()),
                Err(ref error @ LearnError::NotApproved { ref digest, .. }) => {
                    bail!("{error}. {review_hint}, then add --approve {digest}")
                }
                started => started?,
            };
        let (url, digest, address) = (format!("http://{}", listener.local_addr()?), source.digest(), running.address());
        thread::spawn(move || listener.incoming().flatten().for_each(|client| proxy_connection(client, address)));
        let document = json!({"url": url, "model": model.name, "digest": digest});
        output.emit_startup(&document, format_args!("Serving {} (server {digest:.12}) on {url}", model.name));
        while !stop.is_stopped() {
            if !running.is_listening() {
                bail!("the server has ended; `metainfer verify --candidate DIR` shows its output");
            }
            thread::sleep(Duration::from_millis(500));
        }
        Ok(())
    }
}

/// The harness selects the server's own port, so that a stale server cannot respond instead of it.
fn proxy_connection(client: TcpStream, server: SocketAddr) {
    let copy_stream = |mut from: &TcpStream, mut to: &TcpStream| {
        let how = if io::copy(&mut from, &mut to).is_ok() { Shutdown::Write } else { Shutdown::Both };
        let _ = to.shutdown(how);
    };
    let copy_both_ways = move || -> io::Result<()> {
        let received = read_checked_head(&client)?;
        let mut server = TcpStream::connect(server)?;
        server.write_all(&received)?;
        client.set_nodelay(true).and(server.set_nodelay(true))?;
        thread::scope(|scope| {
            thread::Builder::new().spawn_scoped(scope, || copy_stream(&client, &server))?;
            copy_stream(&server, &client);
            Ok(())
        })
    };
    if let Err(error) = thread::Builder::new().spawn(copy_both_ways) {
        tracing::warn!("cannot spawn a thread for a connection: {error}");
    }
}

/// Reads the headers of a connection's first request and rejects a browser's with 403. Returns every byte read.
fn read_checked_head(mut client: &TcpStream) -> io::Result<Vec<u8>> {
    client.set_read_timeout(Some(HEAD_TIMEOUT))?;
    let (mut reader, mut head) = (BufReader::new(client.take(MAX_HEAD_BYTES)), Vec::new());
    while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") {
        if reader.read_until(b'\n', &mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    if let Err(code) = check_relayed_request(&String::from_utf8_lossy(&head)) {
        let message = "this server has no API key, so it refuses web pages and any Host but a loopback name";
        let body = json!({"error": {"message": message, "type": "permission_error", "code": code}}).to_string();
        let headers = format!("content-type: application/json\r\nconnection: close\r\ncontent-length: {}", body.len());
        client.write_all(format!("HTTP/1.1 403 Forbidden\r\n{headers}\r\n\r\n{body}").as_bytes())?;
        // Closing with unread input would reset the connection before the client reads the response.
        client.shutdown(Shutdown::Write)?;
        io::copy(&mut reader, &mut io::sink())?;
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    client.set_read_timeout(None)?;
    head.extend(reader.buffer());
    Ok(head)
}

/// Adds a hint to a `NotCovered` error if a generated server has won the model's race.
pub fn add_server_hint(
    error: ServerError,
    model: &str,
    hub: &HubOptions,
    workspace: Option<&Workspace>,
) -> anyhow::Error {
    let find_winner = || {
        let ServerError::Load(LoadError::NotCovered { .. }) = &error else { return None };
        race::winning_server(workspace?, &resolve_target(model, hub).ok()?).ok()?
    };
    match find_winner() {
        Some((victory, _)) => anyhow!(
            "{error}\nA generated server by {} has won for this model. It is code, so it runs only if you ask: add --engine",
            victory.machine.escape_debug()
        ),
        None => error.into(),
    }
}
