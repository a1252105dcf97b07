//! Reading a model's headers from the mock hub.

use metainfer_model::Checkpoint;

use super::{
    Fault, INDEX_FILE, MODEL, SINGLE_WEIGHTS_FILE, STORE_URL, Setup, assert_says, create_weights, safetensors,
};
use crate::{check_before_download, fetch_headers};

#[test]
fn headers_give_all_shapes_and_temp_directory_is_removed() {
    let setup = Setup::new();
    setup.put(INDEX_FILE, r#"{"weight_map": {"a.weight": "1.safetensors", "b.weight": "2.safetensors"}}"#);
    setup.put("1.safetensors", create_weights());
    setup.put("2.safetensors", safetensors(&[("b.weight", safetensors::Dtype::F32, 250)]));
    setup.hub.state().faults.extend([Fault::Status(503), Fault::DisconnectAfter(200), Fault::DisconnectAfter(200)]);
    let model_headers = fetch_headers(MODEL, &setup.options).unwrap();
    let (shapes, path) = (Checkpoint::open(&model_headers.path).unwrap().shapes(), model_headers.path.clone());
    drop(model_headers);
    assert!(!path.exists());
    assert_eq!(shapes, Checkpoint::open(&setup.resolve(MODEL)).unwrap().shapes());
}

#[test]
fn rejects_truncated_or_invalid_header() {
    let setup = Setup::new();
    setup.hub.state().faults.extend([12; 4].map(Fault::DisconnectAfter));
    assert_says(&fetch_headers(MODEL, &setup.options).err().unwrap(), &[SINGLE_WEIGHTS_FILE, "inside its header"]);
    setup.put(SINGLE_WEIGHTS_FILE, "<html>not found</html>");
    assert_says(&fetch_headers(MODEL, &setup.options).err().unwrap(), &[SINGLE_WEIGHTS_FILE, "not a safetensors file"]);
}

#[test]
fn model_can_be_inspected_before_download() {
    let setup = Setup::new();
    for model in [MODEL, STORE_URL] {
        let (_headers, config, checkpoint) = check_before_download(model, &setup.options).unwrap().unwrap();
        assert_eq!(config.values()["model_type"], "tiny");
        assert_eq!(checkpoint.shapes()["a.weight"], [200]);
    }
}
