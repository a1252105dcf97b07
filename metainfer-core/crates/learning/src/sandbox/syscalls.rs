//! Seccomp filters for restrictions that file rules cannot express. Each applies to the calling thread and its
//! descendants.

use std::collections::BTreeMap;
use std::io;

use seccompiler::SeccompCmpOp::{self, Eq, MaskedEq, Ne};
use seccompiler::{BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter, SeccompRule};

/// An argument's index, and what its low 32 bits are compared with.
type Condition = (u8, SeccompCmpOp, u64);
/// A system call, when all of the conditions hold.
type Rule = (libc::c_long, Vec<Condition>);

/// Blocks the calls that no confined program may make and, if `offline`, outgoing connections.
pub(super) fn apply_base_filters(offline: bool) -> io::Result<()> {
    // io_uring bypasses seccomp filters. Programs fall back when the kernel lacks it.
    install_errno_filter(libc::ENOSYS, vec![(libc::SYS_io_uring_setup, vec![])])?;
    let terminal_injection = (libc::SYS_ioctl, vec![(1, Eq, libc::TIOCSTI as _)]);
    install_errno_filter(libc::EPERM, vec![terminal_injection])?;
    if !offline {
        return Ok(());
    }
    let mut rules = vec![(libc::SYS_connect, vec![])];
    for (call, flags) in [(libc::SYS_sendto, 3), (libc::SYS_sendmsg, 2), (libc::SYS_sendmmsg, 3)] {
        rules.push((call, vec![(flags, MaskedEq(libc::MSG_FASTOPEN as u64), libc::MSG_FASTOPEN as u64)]));
    }
    // Only TCP needs `connect` in order to send.
    for family in [libc::AF_INET, libc::AF_INET6].map(|family| (0, Eq, family as u64)) {
        for kind in [libc::SOCK_DGRAM, libc::SOCK_RAW, libc::SOCK_SEQPACKET] {
            rules.push((libc::SYS_socket, vec![family.clone(), (1, MaskedEq(0xf), kind as u64)]));
        }
        rules.push((libc::SYS_socket, vec![family, (2, Ne, 0), (2, Ne, libc::IPPROTO_TCP as u64)]));
    }
    // Drivers probe for their daemons, and continue on `ECONNREFUSED`.
    install_errno_filter(libc::ECONNREFUSED, rules)
}

/// For Landlock before Linux 6.2, which lets a read-only file be emptied.
pub(super) fn block_truncation() -> io::Result<()> {
    let only_truncates =
        |index| vec![(index, MaskedEq((libc::O_ACCMODE | libc::O_TRUNC) as u64), libc::O_TRUNC as u64)];
    install_errno_filter(libc::ENOSYS, vec![(libc::SYS_openat2, vec![])])?;
    let rules = vec![
        (libc::SYS_truncate, vec![]),
        (libc::SYS_openat, only_truncates(2)),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_open, only_truncates(1)),
    ];
    install_errno_filter(libc::EACCES, rules)
}

/// For Landlock before Linux 6.12, which does not confine signals. The targets are as `kill` takes them.
pub(super) fn block_signals_to(targets: &[i32]) -> io::Result<()> {
    let calls = [
        libc::SYS_kill,
        libc::SYS_tkill,
        libc::SYS_tgkill,
        libc::SYS_rt_sigqueueinfo,
        libc::SYS_rt_tgsigqueueinfo,
        libc::SYS_pidfd_open,
    ];
    let build_rules = |call| targets.iter().map(move |target| (call, vec![(0, Eq, target.cast_unsigned().into())]));
    install_errno_filter(libc::EPERM, calls.into_iter().flat_map(build_rules).collect())?;
    // The sweeper cannot identify a non-dumpable process, so `PR_SET_DUMPABLE` is made a successful no-op.
    install_errno_filter(0, vec![(libc::SYS_prctl, vec![(0, Eq, libc::PR_SET_DUMPABLE as u64)])])
}

/// Makes the calls in `rules` return `errno` without running.
fn install_errno_filter(errno: i32, rules: Vec<Rule>) -> io::Result<()> {
    let compile = || -> Result<BpfProgram, seccompiler::BackendError> {
        let mut calls = BTreeMap::<i64, Vec<SeccompRule>>::new();
        for (call, conditions) in rules {
            let compare =
                |(index, operator, value)| SeccompCondition::new(index, SeccompCmpArgLen::Dword, operator, value);
            let conditions = conditions.into_iter().map(compare).collect::<Result<Vec<_>, _>>()?;
            let rule = (!conditions.is_empty()).then(|| SeccompRule::new(conditions)).transpose()?;
            // The x32 interface has the same calls under a second number.
            for call in [Some(call), cfg!(target_arch = "x86_64").then_some(call | 0x4000_0000)].into_iter().flatten() {
                calls.entry(call as _).or_default().extend(rule.clone());
            }
        }
        let action = SeccompAction::Errno(errno.cast_unsigned());
        SeccompFilter::new(calls, SeccompAction::Allow, action, std::env::consts::ARCH.try_into()?)?.try_into()
    };
    seccompiler::apply_filter(&compile().map_err(io::Error::other)?).map_err(io::Error::other)
}
