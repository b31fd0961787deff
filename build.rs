//! Lists the shaders' parts for `#import`, and hashes the GPU back end so that what was learned about a GPU expires with it.

use std::{
    env, fs,
    hash::{DefaultHasher, Hasher},
    io,
    path::{Path, PathBuf},
};

fn main() -> io::Result<()> {
    let (shaders, mut hasher) = (files("shaders".as_ref())?, DefaultHasher::new());
    for file in shaders.iter().chain(&files("src/gpu".as_ref())?).filter(|file| !file.starts_with("src/gpu/tests")) {
        hasher.write(&fs::read(file)?);
    }
    println!("cargo::rerun-if-changed=shaders\ncargo::rerun-if-changed=src/gpu");
    println!("cargo::rustc-env=SHADELM_KERNELS_HASH={:x}", hasher.finish());

    let parts = shaders.iter().filter_map(|file| {
        let name = file.to_str()?.replace('\\', "/");
        Some(format!("part!({:?}),", name.strip_prefix("shaders/")?.strip_suffix(".wgsl")?))
    });
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    fs::write(out.join("parts.rs"), format!("&[{}]", String::from_iter(parts)))
}

/// Every file under `path`, in order.
fn files(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut found = fs::read_dir(path)?.map(|entry| files(&entry?.path())).collect::<io::Result<Vec<_>>>()?.concat();
    found.sort();
    Ok(found)
}
