//! Toolkit search, on stub files laid out like the wheels of torch 2.5 (CUDA 12.4) and 2.9 (CUDA 13.0).

use super::*;

struct FakeRoot(tempfile::TempDir);

impl FakeRoot {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn add(&self, directory: &str, names: &[&str]) {
        for path in names.iter().map(|name| self.0.path().join(directory).join(name)) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, directory).unwrap();
        }
    }

    fn add_compiler(&self, directory: &str, version: &str) {
        let major = version.split('.').next().unwrap().replace("11", "11.2");
        self.add(directory, &[&format!("libnvrtc.so.{major}"), &format!("{BUILTINS_PREFIX}{version}")]);
    }

    fn add_cublas(&self, directory: &str, version: &str) {
        let major = version.split('.').next().unwrap();
        self.add(directory, &[&format!("libcublas.so.{major}"), &format!("libcublasLt.so.{major}")]);
    }

    fn add_torch(&self, prefix: &str, version: &str) {
        let site = format!("{prefix}/lib/python3.12/site-packages");
        let (compiler, cublas) = if version < "13" { ("cuda_nvrtc", "cublas") } else { ("cu13", "cu13") };
        self.add_compiler(&format!("{site}/nvidia/{compiler}/lib"), version);
        self.add_cublas(&format!("{site}/nvidia/{cublas}/lib"), version);
    }

    fn find(&self, driver: &str, capability: Version) -> Result<Toolkit, String> {
        let mut options = UpOptions::new("unused");
        options.variables.insert("HOME".into(), self.0.path().join("root").into());
        let mut gpus = Gpus::supposing(&[24_564]);
        (gpus.cuda, gpus.cards[0].compute_capability) = (Some(driver.to_owned()), Some(capability));
        Toolkit::find(&list_prefixes(&options, self.0.path()), &gpus)
    }
}

#[test]
fn finds_nvrtc_and_cublas_in_inactive_environments() {
    let prefixes =
        ["root/miniconda3", "root/miniconda3/envs/llm", "root/.local", "opt/conda", "usr/local", "data/my env"];
    for (prefix, version) in prefixes.into_iter().zip(["12.4", "13.0"].into_iter().cycle()) {
        let root = FakeRoot::new();
        root.add_torch(prefix, version);
        root.add("root/.conda", &["environments.txt"]);
        let listed = format!("/gone\r\n\r\n{}/data/my env\r\n", root.0.path().display());
        fs::write(root.0.path().join("root/.conda/environments.txt"), listed).unwrap();

        let toolkit = root.find("13.0", (8, 9)).unwrap();
        toolkit.link(&root.0.path().join("links")).unwrap();
        let directories = toolkit.link(&root.0.path().join("links")).unwrap();
        let (builtins, cublas_lt) =
            (format!("{BUILTINS_PREFIX}{version}"), format!("libcublasLt.so.{}", &version[..2]));
        for (index, name) in [(0, "libnvrtc.so"), (0, &builtins), (1, "libcublas.so"), (1, &cublas_lt)] {
            assert!(fs::read_to_string(directories[index].join(name)).unwrap().starts_with(prefix), "{name}");
        }
        assert_eq!((toolkit.get_cublas_warning(), toolkit.nvcc_root), (None, None));
    }
}

#[test]
fn prefers_cublas_and_warns_without_it() {
    let root = FakeRoot::new();
    root.add_compiler("usr/local/cuda/lib64", "12.8");
    let toolkit = root.find("13.0", (8, 9)).unwrap();
    assert!(toolkit.get_cublas_warning().unwrap().ends_with("pip install nvidia-cublas-cu12"));
    assert_eq!(toolkit.link(&root.0.path().join("links")).unwrap(), [root.0.path().join("links/lib")]);
    root.add_torch("root/miniconda3", "12.4");
    assert_eq!(root.find("13.0", (8, 9)).unwrap().version, (12, 4));
}

#[test]
fn prefers_a_full_toolkit_unless_incompatible_with_driver_or_gpu() {
    let root = FakeRoot::new();
    root.add_compiler("usr/local/cuda/lib64", "13.0");
    root.add_cublas("usr/local/cuda/lib64", "13.0");
    root.add("usr/local/cuda/bin", &["nvcc"]);
    root.add_torch("root/miniconda3", "12.4");
    assert_eq!(root.find("13.0", (8, 9)).unwrap().nvcc_root, Some(root.0.path().join("usr/local/cuda")));
    assert_eq!(root.find("12.8", (8, 9)).unwrap().version, (12, 4));
    assert_eq!(root.find("13.0", (7, 0)).unwrap().version, (12, 4));
}

#[test]
fn error_lists_incompatible_toolkits_and_a_hint() {
    let root = FakeRoot::new();
    assert!(root.find("12.2", (8, 9)).unwrap_err().starts_with("none was found; run: pip install"));
    root.add_torch("root/new", "12.4");
    root.add_torch("root/old", "11.8");
    let error = root.find("12.2", (8, 9)).unwrap_err();
    for expected in ["12.4, which is newer than the driver's 12.2", "11.8, which is older", "cu12<12.3'"] {
        assert!(error.contains(expected), "{error}");
    }
    assert!(root.find("11.8", (8, 9)).unwrap_err().ends_with("update the driver to one for CUDA 12"));
}
