//! The variables that configure the hub.

use std::fs;

use super::{Setup, create_options};

#[test]
fn most_specific_cache_variable_takes_precedence() {
    let home = tempfile::tempdir().unwrap();
    let all = [("HF_HUB_CACHE", "~/exact"), ("HF_HOME", "~/hf"), ("XDG_CACHE_HOME", "~/xdg")];
    for (skipped, cache) in ["exact", "hf/hub", "xdg/huggingface/hub", ".cache/huggingface/hub"].iter().enumerate() {
        assert_eq!(create_options(Some(home.path()), &all[skipped..]).cache, Some(home.path().join(cache)));
    }
}

#[test]
fn token_variable_takes_precedence_over_saved_token() {
    let home = tempfile::tempdir().unwrap();
    let options = |value| create_options(Some(home.path()), &[("HF_HOME", "~"), ("HF_TOKEN", value)]);
    assert_eq!(options("").get_endpoint_token(), None);
    fs::write(home.path().join("token"), "\u{feff}hf_saved\r\n").unwrap();
    assert_eq!(options("").get_endpoint_token(), Some("hf_saved"));
    assert_eq!(options(" hf_given\n").get_endpoint_token(), Some("hf_given"));
}

#[test]
fn offline_accepts_the_same_values_as_python() {
    let is_offline = |value| create_options(None, &[("HF_HUB_OFFLINE", value)]).offline;
    assert_eq!(["1", "True", "ON", "yes"].map(is_offline), [true; 4]);
    assert_eq!(["0", "false", ""].map(is_offline), [false; 3]);
}

#[test]
fn saved_token_goes_only_to_huggingface_co_and_explicit_token_to_endpoint() {
    let (home, mut setup) = (tempfile::tempdir().unwrap(), Setup::new());
    fs::write(home.path().join("token"), "hf_saved").unwrap();
    let endpoint = setup.hub.endpoint();
    for (explicit, expected) in [("", None), ("hf_explicit", Some("Bearer hf_explicit"))] {
        setup.options =
            create_options(Some(home.path()), &[("HF_HOME", "~"), ("HF_ENDPOINT", &endpoint), ("HF_TOKEN", explicit)]);
        setup.assert_downloads();
        let requests = std::mem::take(&mut setup.hub.state().requests);
        let tokens: Vec<_> =
            requests.iter().map(|request| request.headers.get("authorization").map(String::as_str)).collect();
        assert!(tokens[0] == expected && !tokens.contains(&Some("Bearer hf_saved")), "{tokens:?}");
    }
    // The bindings set the endpoint after the variables are read.
    let mut options = create_options(Some(home.path()), &[("HF_HOME", "~")]);
    for (endpoint, expected) in [
        ("https://HuggingFace.co/", Some("hf_saved")),
        ("http://huggingface.co", None),
        ("https://huggingface.co.example", None),
        ("https://huggingface.co@mirror.example", None),
    ] {
        options.endpoint = endpoint.into();
        assert_eq!(options.get_endpoint_token(), expected, "{endpoint}");
        assert_eq!(options.list_child_variables().is_empty(), expected.is_some(), "{endpoint}");
    }
}
