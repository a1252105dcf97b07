//! Reference lookup: which recordings match a model, and the errors when none does.

use tempfile::TempDir;

use super::*;

#[track_caller]
fn assert_mismatch(model: &TempDir, cause: &str) {
    assert_contains(find_reference(model, RECORDING_PATH).unwrap_err(), cause);
}

fn read_as_recording(model: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> Result<Reference, ReferenceError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    write_file(&file, contents);
    find_reference(model, file.path())
}

#[test]
fn rejects_recording_for_different_weights_or_config() {
    let tuned = copy_tiny_with_bytes("model.safetensors", |bytes| *bytes.iter_mut().nth_back(1).unwrap() ^= 1);
    assert_mismatch(&tuned, "other weights");
    let changed = copy_tiny_with_config(json!({"rms_norm_eps": 0.5}));
    assert_mismatch(&changed, "rms_norm_eps = 0.004, and config.json has 0.5");
    assert_mismatch(&create_unsupported_model(), "of a `llama` model");
}

fn copy_tiny_without_keys(keys: &[&str]) -> TempDir {
    copy_tiny_with_json("config.json", |config| {
        config.as_object_mut().unwrap().retain(|key, _| !keys.contains(&key.as_str()));
    })
}

#[test]
fn rejects_recording_after_output_affecting_key_is_added_or_removed() {
    assert_mismatch(&copy_tiny_with_config(json!({"is_causal": false})), "made without is_causal");
    for key in ["rope_parameters", "rms_norm_eps"] {
        assert_mismatch(&copy_tiny_without_keys(&[key]), &format!("config.json has no {key}"));
    }
    let implied = copy_tiny_without_keys(&["hidden_act", "head_dim", "bos_token_id"]);
    assert!(find_reference(implied.path(), RECORDING_PATH).is_ok());
}

#[test]
fn accepts_missing_key_if_defaulted_or_a_legacy_alias_of_a_present_key() {
    let is_accepted = |model: &Path, has_legacy_alias: bool| {
        let mut recorded = read_recording();
        recorded["model"]["left_out"] = json!(["rope_parameters"]);
        if has_legacy_alias {
            recorded["model"]["config"]["rotary_base"] = json!(500);
            recorded["study"]["class"]["old_spellings"] = json!(["rotary_base"]);
        }
        read_as_recording(model, recorded.to_string()).is_ok()
    };
    let bare = copy_tiny_without_keys(&["rope_parameters"]);
    assert!(is_accepted(bare.path(), false));
    assert!(is_accepted(Path::new(TINY_MODEL), true));
    assert!(!is_accepted(bare.path(), true));
}

#[test]
fn accepts_recording_for_resaved_model() {
    let renamed = copy_tiny_with_tensor_names(|name| vec![name.replace("model.", "")]);
    let rewritten = copy_tiny_with_config(json!({"transformers_version": "9", "use_cache": false, "trainer_note": 1,
        "rope_parameters": null, "rope_theta": 500}));
    for model in [renamed, rewritten] {
        assert!(find_reference(model.path(), RECORDING_PATH).unwrap().to_string().starts_with("a recording"));
    }
}

#[test]
fn recording_round_trips_with_bom_and_crlf() {
    let pretty = format!("\u{feff}{:#}\n", read_recording()).replace('\n', "\r\n");
    let directory = tempfile::tempdir().unwrap();
    let recorded = read_as_recording(TINY_MODEL, pretty).unwrap().record(&StopFlag::default()).unwrap();
    recorded.write(directory.path().join("again.json")).unwrap();
    assert!(fs::read(directory.path().join("again.json")).unwrap() == fs::read(RECORDING_PATH).unwrap());
    assert!(recorded.write(directory.path().join("no/such.json")).unwrap_err().to_string().starts_with("cannot write"));
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
}

#[test]
fn rejects_corrupt_or_newer_recording_with_the_cause() {
    let get_error = |bytes: &[u8]| read_as_recording(TINY_MODEL, bytes).unwrap_err().to_string();
    assert!(get_error(&fs::read(RECORDING_PATH).unwrap()[..1000]).contains("truncated"));
    assert!(get_error(br#"{"format": 2, "all": "new"}"#).contains("upgrade MetaInfer"));
    assert!(get_error(b"<html>").contains("not a file from `metainfer reference`"));
    assert!(get_error(b"\xff\xfe{\0").contains("not UTF-8"));
    for pointer in ["/held_back/cases", "/held_back/cases/0/steps/3", "/held_back/twins/0/cases/0/prompt"] {
        let mut recorded = read_recording();
        *recorded.pointer_mut(pointer).unwrap() = json!([]);
        assert!(get_error(recorded.to_string().as_bytes()).contains("completions are missing"), "{pointer}");
    }
}

#[test]
fn url_reference_cannot_be_recorded() {
    let server = Running::tiny();
    let reference = find_reference(TINY_MODEL, server.url()).unwrap();
    assert!(matches!(reference.record(&StopFlag::default()), Err(ReferenceError::UrlCannotTeach)));
}

#[test]
fn built_in_reference_always_uses_f32_and_proves_no_recipe() {
    let mut candidate_options = EngineOptions::default();
    (candidate_options.precision, candidate_options.threads) = (Precision::Int4, Some(1));
    let reference = Reference::own(TINY_MODEL, &candidate_options).unwrap();
    let report = run_gates_on(&reference, TINY_MODEL, &BUILT_IN, |_| {});
    assert!(report.passed && !report.proves_recipe, "{report}");
    assert!(get_check(&report, "alone").summary.contains("worst error 0.0000"), "{report}");
    assert!(matches!(reference.record(&StopFlag::default()), Err(ReferenceError::UrlCannotTeach)));

    let unknown = create_unsupported_model();
    assert!(Reference::own(unknown.path(), &candidate_options).unwrap_err().to_string().contains("wombat"));
}

#[cfg(unix)]
mod python {
    use super::*;

    fn create_environment(script: &str) -> TempDir {
        let root = tempfile::tempdir().unwrap();
        write_program(&root.path().join("bin/python"), script);
        root
    }

    #[test]
    fn accepts_executable_bin_directory_or_root_and_ignores_startup_output() {
        let root = create_environment(r#"echo Welcome; [ -f "$1" ] && echo '{"result": "5.1"}'; read -r line"#);
        for python in [root.path().join("bin/python"), root.path().join("bin"), root.path().into()] {
            assert_eq!(Reference::transformers(TINY_MODEL, Some(&python)).unwrap().to_string(), "transformers 5.1");
        }
    }

    #[test]
    fn unusable_interpreter_reports_cause_and_install_hint() {
        let (old, empty) =
            (create_environment(r#"echo '{"error": "it has transformers 4.5"}'"#), tempfile::tempdir().unwrap());
        for (python, cause) in [
            (old.path(), "it has transformers 4.5"),
            (empty.path(), "no python3 or python in it"),
            (&empty.path().join("python"), "not found"),
        ] {
            let error = Reference::transformers(TINY_MODEL, Some(python)).unwrap_err();
            assert_contains_all(error, &[cause, "pip install"]);
        }
    }

    #[test]
    fn crash_reports_stderr() {
        let root = create_environment(r#"echo '{"result": "5.1"}'; read -r line; echo out of memory >&2; exit 9"#);
        let reference = Reference::transformers(TINY_MODEL, Some(root.path())).unwrap();
        assert_contains(reference.record(&StopFlag::default()).unwrap_err(), "out of memory");
    }

    #[test]
    fn stop_flag_interrupts_hung_interpreter() {
        let root = create_environment(r#"echo '{"result": "5.1"}'; read -r line; touch "$0.working"; exec sleep 600"#);
        let (reference, stop) = (Reference::transformers(TINY_MODEL, Some(root.path())).unwrap(), StopFlag::default());
        std::thread::scope(|scope| {
            let recording = scope.spawn(|| reference.record(&stop));
            wait_until("it works", || root.path().join("bin/python.working").exists());
            stop.stop();
            assert!(matches!(recording.join().unwrap(), Err(ReferenceError::Stopped)));
        });
    }
}
