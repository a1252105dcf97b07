//! Weights that another program writes to while they load.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;

use metainfer_core::LoadError;

use super::*;

/// Calls `modify` on the weight file once the first layer has been read.
fn load_while_modifying(modify: fn(&Path)) -> Result<Engine, LoadError> {
    let (model, mut modify) = (copy_model(TINY_MODEL), Some(modify));
    let mut options = EngineOptions::default();
    (options.device, options.threads) = (Device::Cpu, Some(2));
    Engine::load_with_progress(model.path().to_str().unwrap(), &options, |_| {
        modify.take().into_iter().for_each(|modify| modify(&model.path().join("model.safetensors")));
    })
}

fn rewrite_in_place(path: &Path) -> File {
    let mut file = File::options().write(true).open(path).unwrap();
    file.seek(SeekFrom::End(-64)).and_then(|_| file.write_all(&[0; 64])).unwrap();
    file
}

#[cfg(unix)]
#[test]
fn load_fails_if_weights_change_without_affecting_other_engines() {
    let other_engine = load_model(TINY_MODEL);
    let expected = generate_ids(&other_engine, greedy(&[1, 2, 3], 4));
    let modifications: [fn(&Path); 5] = [
        |path| drop(File::create(path).unwrap()),
        |path| drop(rewrite_in_place(path)),
        |path| write_file(path, vec![0xff; path.metadata().unwrap().len() as usize]),
        |path| {
            let modified = path.metadata().unwrap().modified().unwrap();
            rewrite_in_place(path).set_modified(modified).unwrap();
        },
        |path| fs::remove_file(path).unwrap(),
    ];
    for (index, modify) in modifications.into_iter().enumerate() {
        let message = load_while_modifying(modify).unwrap_err().to_string();
        assert!(message.contains("model.safetensors: the file changed"), "modification {index}: {message}");
    }
    assert_eq!(generate_ids(&other_engine, greedy(&[1, 2, 3], 4)), expected);
}

#[test]
fn a_new_hard_link_does_not_fail_a_load() {
    load_while_modifying(|path| fs::hard_link(path, path.with_extension("backup")).unwrap()).unwrap();
}
