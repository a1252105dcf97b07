//! Parsing of pasted SSH commands.

use super::*;

fn normalize(line: &str) -> String {
    let target: SshTarget = line.parse().unwrap_or_else(|error| panic!("{line:?}: {error}"));
    assert_eq!(target.to_string().parse::<SshTarget>().unwrap(), target);
    target.to_string()
}

#[test]
fn parses_pasted_variants() {
    for line in [
        "ssh -p 23456 root@gpu.example.com",
        "ssh root@gpu.example.com -p 23456",
        "ssh -p23456 -l root GPU.example.com",
        "ssh gpu.example.com -l root -P 23456",
        "ssh -o Port=23456 -oUser=root -o 'StrictHostKeyChecking no' -tt -- gpu.example.com",
        "ssh -CNp 23456 root@gpu.example.com:23456",
        "ssh-p 23456 root @ gpu.example.com",
        "ssh ssh://root@gpu.example.com:23456/",
        "root@gpu.example.com:23456",
        "$ -p 23456 root@gpu.example.com",
        "\u{feff}  $ ssh\t-p  23456\u{a0}root@gpu.example.com\u{200b}\r\n",
        "# ssh -p 23456 root@gpu.example.com # the new GPU",
        "(base) me@laptop:~/.ssh$ ssh -p 23456 root@gpu.example.com",
        "[me@door ssh]# /usr/bin/ssh -p 23456 root@gpu.example.com;",
        "PS C:\\Users\\me> ssh.exe -p 23456 root@gpu.example.com",
        "SSH 登录指令：ssh -p 23456 root@gpu.example.com。",
        "登录指令\nSsh –p 23456 root@gpu.example.com",
        "ｓｓｈ　－ｐ　２３４５６　ｒｏｏｔ＠ｇｐｕ。ｅｘａｍｐｌｅ．ｃｏｍ",
        "“ssh -p 23456 root@gpu.example.com”",
        "「ssh -p 23456 'root@gpu.example.com'」",
        "`ssh -p 23456 root@gpu.example.com`",
        "```bash\nssh -p 23456 \\\r\n  root@gpu.example.com\n```",
    ] {
        assert_eq!(normalize(line), "ssh -p 23456 root@gpu.example.com", "{line:?}");
    }
    for (line, expected) in [
        ("ssh ubuntu@192.0.2.7", "ssh -p 22 ubuntu@192.0.2.7"),
        ("ssh ssh@ssh.example.com", "ssh -p 22 ssh@ssh.example.com"),
        ("ssh me@root+vm7@example.com", "ssh -p 22 me@root+vm7@example.com"),
        ("ssh root@2001:db8::7 -p 23", "ssh -p 23 root@[2001:db8::7]"),
        ("root@[2001:db8::7]:23", "ssh -p 23 root@[2001:db8::7]"),
        ("ssh root@example.com -i “~/我的 key.pem”", "ssh -p 22 -i '~/我的 key.pem' root@example.com"),
        ("ssh -CNg -L 8006:127.0.0.1:6006 root@192.0.2.7 -p 23", "ssh -p 23 -L 8006:127.0.0.1:6006 root@192.0.2.7"),
    ] {
        assert_eq!(normalize(line), expected);
    }
    let options = TunnelOptions::for_target(&"ssh -g -L 0.0.0.0:81:localhost:82 root@example.com".parse().unwrap());
    assert_eq!((options.listen.to_string().as_str(), options.remote_port), ("127.0.0.1:81", 82));
}

#[test]
fn rejects_invalid_command_without_echo() {
    for (line, cause) in [
        ("", "no host"),
        ("ssh -p 22", "no host"),
        ("hunter2", "no user"),
        ("ssh root@example.com -p", "-p has no value"),
        ("ssh root@example.com -p hunter2", "1 to 65535"),
        ("ssh root@example.com -p 0", "1 to 65535"),
        ("ssh root@example.com:65536", "1 to 65535"),
        ("ssh -p 23 root@example.com:24", "two different ports"),
        ("ssh -p 23 root@example.com # old\nssh -p 24 root@example.org", "no part of a login"),
        ("ssh -l me root@example.com", "two different users"),
        ("ssh root@example.com hunter2", "METAINFER_SSH_PASSWORD"),
        ("登录指令：ssh root@example.com\n密码：hunter2", "METAINFER_SSH_PASSWORD"),
        ("ssh root:hunter2@example.com", "METAINFER_SSH_PASSWORD"),
        ("sshpass -p hunter2 ssh root@example.com", "METAINFER_SSH_PASSWORD"),
        ("ssh root@example.com 'hunter2", "quote"),
        ("ssh root@example.com\u{1b}[201~", "control characters"),
        ("ssh -o ProxyCommand='echo hunter2' root@example.com", "-o ProxyCommand is not"),
        ("ssh -oLocalCommand=hunter2 root@example.com", "-o LocalCommand is not"),
        ("ssh -o hunter2 root@example.com", "needs a setting"),
        ("ssh -F hunter2 root@example.com", "-F is not"),
        ("ssh -J me@example.org root@example.com", "jump hosts"),
        ("ssh -L 1:example.org:2 root@example.com", "the instance itself"),
        ("ssh root@-oProxyCommand=hunter2", "the host is"),
        ("ssh 'root@$(hunter2)'", "the host is"),
        ("ssh -l -oProxyCommand=hunter2 example.com", "the user must"),
        (&"hunter2".repeat(1000), "longer than"),
    ] {
        let error = line.parse::<SshTarget>().expect_err(line).to_string();
        assert_contains(&error, cause);
        assert!(!error.contains("hunter2"), "{error}");
    }
}

#[test]
fn accepted_target_has_no_metacharacters_and_round_trips() {
    let fragments: Vec<_> =
        "ssh | | |-|-p |22|-l |-i |-o |-L|@|root|a.b|:|::1|[|]|'|\"|\\|$|`|;|=|#|\n|。|密".split('|').collect();
    let (mut rng, mut accepted) = (fastrand::Rng::with_seed(8), 0);
    for _ in 0..10_000 {
        let mut tokens = vec!["ssh ", "-p ", "23 ", "root", "@", "example.com"];
        for _ in 0..rng.usize(1..5) {
            tokens.insert(rng.usize(..=tokens.len()), fragments[rng.usize(..fragments.len())]);
        }
        let Ok(target) = tokens.concat().parse::<SshTarget>() else { continue };
        for part in [target.user(), target.host()] {
            let has_metacharacter = part.contains([' ', '\n', '\'', '"', '\\', '$', '`', ';']);
            assert!(!part.starts_with('-') && !has_metacharacter, "{tokens:?}");
        }
        assert_eq!(target.to_string().parse::<SshTarget>().unwrap(), target, "{tokens:?}");
        accepted += 1;
    }
    assert!(accepted > 500, "{accepted}");
}
