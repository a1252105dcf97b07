//! Remote commands, uploads and supervised port forwarding, through the system's OpenSSH `ssh`.
//!
//! ```no_run
//! # mod metainfer_core { pub use {metainfer_util::StopFlag, metainfer_cloud as cloud}; }
//! use std::time::Duration;
//!
//! use metainfer_core::StopFlag;
//! use metainfer_core::cloud::ssh::{Ssh, SshOptions, TunnelOptions};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let ssh = Ssh::new("ssh -p 23456 root@gpu.example.com".parse()?, SshOptions::new("state/ssh"))?;
//! let (minute, stop) = (Duration::from_secs(60), StopFlag::default());
//! let gpus = ssh.run(&["nvidia-smi", "-L"], b"", minute, &stop)?.stdout;
//! let tunnel = ssh.tunnel(&TunnelOptions::default(), |state| println!("{state:?}"))?;
//! tunnel.wait_until_up(minute, &stop)?;
//! # Ok(())
//! # }
//! ```

mod client;
mod error;
mod options;
mod process;
mod target;
mod tunnel;
mod upload;

pub use client::{CommandOutput, Ssh};
pub use error::SshError;
pub(super) use options::PASSWORD_VARIABLE;
pub use options::SshOptions;
pub use target::SshTarget;
pub use tunnel::{Tunnel, TunnelOptions, TunnelState};
pub use upload::Uploaded;
