//! Getting changes to the remote, and pulling the remote's.
//!
//! It takes no lock. A change that is there already adds nothing, so any process may push any entry, any number of
//! times, and the remote's compare-and-swap orders them.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::change::{Change, PushMode, Writer};
use super::commit::{CommitChain, now};
use super::{KnowledgeError, PushResult, Result, Snapshot, Workspace, compute_short_hash, store};

/// How long to retry while other machines keep pushing first.
const CONTENTION_TIMEOUT: Duration = Duration::from_secs(180);
const MAX_BACKOFF: Duration = Duration::from_secs(4);
const MAX_UNCONFIRMED_PUSHES: u32 = 2;
const OUTBOX_DIRECTORY: &str = "outbox";

/// Where a published change is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Published {
    /// On the remote.
    Pushed,
    /// On this machine's disk, until a later [`publish`](Workspace::publish) or [`sync`](Workspace::sync) gets through.
    Queued,
}

/// What [`Workspace::sync`] did.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct SyncReport {
    /// The remote's commit afterwards.
    pub commit: String,
    /// Whether the remote had anything new.
    pub pulled: bool,
    /// How many waiting changes are now on the remote.
    pub pushed: usize,
    /// Why each change that still waits cannot be pushed. It is kept.
    pub held: Vec<String>,
    /// Why the work tree was left as it was, such as a person's edit to a file that has changed.
    /// Machines read git objects, so they have the new knowledge all the same.
    pub work_tree_behind: Option<String>,
}

#[derive(Default)]
struct FlushResult {
    pushed: usize,
    held: Vec<(PathBuf, KnowledgeError)>,
}

impl Workspace {
    /// Checks a change against the write rules, stores it on disk, and pushes it with all others that wait.
    ///
    /// A remote that is unreachable or refuses gives [`Published::Queued`] and a warning. Publishing the same files
    /// again does nothing. The work tree follows at the next [`sync`](Self::sync).
    pub fn publish(&self, writer: Writer, change: Change) -> Result<Published> {
        let change = self.redact_change(change);
        change.check(writer, self.machine_id(), PushMode::Queue)?;
        let entry = self.enqueue_change(writer, change)?;
        match self.fetch().and_then(|base| self.retry_after_repair(|| self.flush(base.clone()))) {
            Ok(flushed) => match flushed.held.into_iter().find(|(path, _)| *path == entry) {
                Some((_, error)) => store::remove(&entry).and(Err(error)),
                None => Ok(Published::Pushed),
            },
            Err(error) => {
                tracing::warn!("{error}; the change is kept, and goes with the next sync");
                Ok(Published::Queued)
            }
        }
    }

    /// Pulls, pushes what waits, and brings the work tree up to date unless a person's work is in the way.
    pub fn sync(&self) -> Result<SyncReport> {
        // A fetch reads few objects, so it would not notice most that a power cut has emptied.
        if self.has_empty_objects()
            && let Err(error) = self.repair()
        {
            tracing::warn!("{error}");
        }
        let before = self.snapshot().ok().map(|snapshot| snapshot.commit);
        let fetched = self.fetch()?;
        let pulled = before != Some(fetched.commit);
        let flushed = self.retry_after_repair(|| self.flush(fetched.clone()));
        // What was pulled is shown even if nothing could be pushed.
        let work_tree_behind = self.update_work_tree().err().map(|error| error.to_string());
        let FlushResult { pushed, held } = flushed?;
        let held = held.iter().map(|(path, error)| format!("{error} (waiting in {})", path.display())).collect();
        Ok(SyncReport { commit: self.snapshot()?.id().into(), pulled, pushed, held, work_tree_behind })
    }

    /// How many changes wait for the remote.
    pub fn queued(&self) -> Result<usize> {
        Ok(self.list_queued_changes()?.len())
    }

    /// Pushes one commit on exactly `base`, or nothing. It is never queued or rebased, and fails if a path is taken.
    /// After `Unknown`, and after an error too, it may have landed.
    pub(crate) fn push_on(&self, base: &Snapshot, writer: Writer, change: Change) -> Result<PushResult> {
        let chain = self.retry_after_repair(|| {
            let mut chain = CommitChain::on(base);
            chain.add(self.machine_id(), writer, &change, PushMode::CompareAndSwap, now()).map(|()| chain)
        })?;
        self.push_chain(base, &chain)
    }

    fn push_chain(&self, base: &Snapshot, chain: &CommitChain) -> Result<PushResult> {
        let branch = format!("refs/heads/{}", self.identity.branch);
        let swap = self.git().push_with_lease(&branch, Some(base.commit), Some(chain.tip))?;
        if swap == PushResult::Accepted {
            self.record_known_commit(&chain.repository, Some(base.commit), chain.tip)?;
        }
        Ok(swap)
    }

    fn flush(&self, mut base: Snapshot) -> Result<FlushResult> {
        let start = Instant::now();
        let (mut attempt, mut rejected, mut unconfirmed_count) = (start, 0, 0);
        loop {
            let (mut chain, mut included, mut held) = (CommitChain::on(&base), Vec::new(), Vec::new());
            for path in self.list_queued_changes()? {
                let add = |entry: QueuedChange| {
                    chain.add(&entry.machine, entry.writer, &entry.change, PushMode::Queue, entry.time)
                };
                match store::read(&path).and_then(|waiting| waiting.map(add).transpose()) {
                    Ok(Some(())) => included.push(path),
                    // Another process has pushed it.
                    Ok(None) => {}
                    Err(
                        error @ (KnowledgeError::Forbidden { .. }
                        | KnowledgeError::Damaged { .. }
                        | KnowledgeError::NewerFormat { .. }),
                    ) => held.push((path, error)),
                    Err(error) => return Err(error),
                }
            }
            let swap = match chain.tip == base.commit {
                true => PushResult::Accepted,
                false if unconfirmed_count >= MAX_UNCONFIRMED_PUSHES => {
                    return Err(self.git().unreachable("the remote did not confirm repeated pushes"));
                }
                false if start.elapsed() > CONTENTION_TIMEOUT => {
                    let cause = format!("{rejected} pushes were rejected because other machines pushed first");
                    return Err(self.git().unreachable(cause));
                }
                false => self.push_chain(&base, &chain)?,
            };
            match swap {
                PushResult::Accepted => {
                    included.iter().try_for_each(|path| store::remove(path))?;
                    return Ok(FlushResult { pushed: included.len(), held });
                }
                PushResult::Unknown => unconfirmed_count += 1,
                PushResult::Rejected => {
                    rejected += 1;
                    // Two attempts collide if they overlap, so the backoff scales with the duration of an attempt.
                    let max_delay = (attempt.elapsed() * (1 << rejected.min(4))).min(MAX_BACKOFF);
                    self.pause(max_delay.mul_f64(fastrand::f64()));
                }
            }
            attempt = Instant::now();
            base = self.fetch()?;
        }
    }

    #[doc(hidden)]
    pub fn pause(&self, length: Duration) {
        self.stop.sleep(length);
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct QueuedChange {
    pub machine: String,
    pub writer: Writer,
    /// Seconds since 1970.
    pub time: i64,
    #[serde(flatten)]
    pub change: Change,
}

/// The outbox: changes that wait for the remote, one file each. An entry is removed only once the remote holds it.
impl Workspace {
    /// Returns the entry's file, which is an earlier one if the same files wait already.
    fn enqueue_change(&self, writer: Writer, change: Change) -> Result<PathBuf> {
        let files = change.files.iter().map(|file| compute_short_hash(&file.path) + &compute_short_hash(&file.text));
        let suffix = format!("-{}.json", compute_short_hash(files.collect::<String>()));
        let is_same = |path: &PathBuf| {
            path.to_string_lossy().ends_with(&suffix) && matches!(store::read::<QueuedChange>(path), Ok(Some(_)))
        };
        if let Some(earlier) = self.list_queued_changes()?.into_iter().find(is_same) {
            return Ok(earlier);
        }
        let (machine, now) = (self.machine_id().into(), chrono::Utc::now());
        let path = self.get_private_path(OUTBOX_DIRECTORY).join(format!("{:020}{suffix}", now.timestamp_micros()));
        store::write(&path, &QueuedChange { machine, writer, time: now.timestamp(), change })?;
        Ok(path)
    }

    /// Oldest first.
    pub(super) fn list_queued_changes(&self) -> Result<Vec<PathBuf>> {
        let outbox = self.get_private_path(OUTBOX_DIRECTORY);
        let listed = std::fs::read_dir(&outbox).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut paths: Vec<PathBuf> = match listed {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            listed => listed.map_err(KnowledgeError::io("list", &outbox))?,
        };
        paths.retain(|path| path.extension().is_some_and(|suffix| suffix == "json"));
        paths.sort();
        Ok(paths)
    }
}
