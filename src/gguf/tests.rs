use super::*;
use crate::formats::Format;
use crate::util::{TestFolder, fuzz};

fn sample_metadata() -> Metadata {
    let mut metadata = Metadata::default();
    metadata.set("narrow", 7u8);
    metadata.set("negative", -1i64);
    metadata.set("ratio", 0.5f64);
    metadata.set("name", "tiny");
    metadata.set("heads", vec![4i32, 0, 8]);
    metadata.set("tokens", Strings::from_iter([&b"a"[..], b"", b"\xff\xfe"]));
    metadata
}

/// Each tensor is one q8_0 block, filled with its name's first letter.
fn file_of(metadata: &Metadata, names: &[&str]) -> Vec<u8> {
    let tensors = names.iter().map(|name| TensorInfo::new(name, Format::Q8_0, &[32]).unwrap());
    let layout = Layout::new(metadata, tensors.collect()).unwrap();
    layout.assemble(names.iter().map(|name| [name.as_bytes()[0]; 34]))
}

/// Three shards, of which the first has no tensors.
fn write_split(folder: &TestFolder) -> Vec<PathBuf> {
    let write = |(index, names): (usize, &[&str])| {
        let mut metadata = if index == 0 { sample_metadata() } else { Metadata::default() };
        metadata.set("split.no", index as u16);
        metadata.set("split.count", 3u16);
        metadata.set("split.tensors.count", 3i32);
        folder.write(&format!("m-0000{}-of-00003.gguf", index + 1), file_of(&metadata, names))
    };
    [&[][..], &["a", "b"], &["c"]].into_iter().enumerate().map(write).collect()
}

fn refusal(path: &Path) -> String {
    Gguf::open(path).unwrap_err().to_string()
}

#[test]
fn keys_survive_writing_and_read_as_any_type_that_holds_them() {
    let metadata = Header::parse(&file_of(&sample_metadata(), &["a"])[..]).unwrap().metadata;
    assert!(metadata.iter().eq(sample_metadata().iter()));
    assert_eq!(metadata.require::<usize>("narrow").unwrap(), 7);
    assert_eq!(metadata.require::<f32>("ratio").unwrap(), 0.5);
    assert_eq!(metadata.require::<Vec<u32>>("heads").unwrap(), [4, 0, 8]);
    for key in ["negative", "ratio", "name", "absent"] {
        assert!(metadata.require::<usize>(key).unwrap_err().to_string().contains(key));
    }
}

#[test]
fn any_shard_opens_the_whole_model() {
    let folder = TestFolder::new();
    for path in write_split(&folder) {
        let model = Gguf::open(&path).unwrap();
        assert_eq!(model.metadata.require::<&str>("name").unwrap(), "tiny");
        for name in ["a", "b", "c"] {
            let bytes = model.read_tensor(model.tensor(name).unwrap()).unwrap();
            assert_eq!(bytes, [name.as_bytes()[0]; 34]);
        }
    }
}

#[test]
fn a_missing_renamed_or_misplaced_shard_is_named() {
    let folder = TestFolder::new();
    let paths = write_split(&folder);
    let renamed = folder.path().join("renamed.gguf");
    std::fs::rename(&paths[1], &renamed).unwrap();
    assert!(refusal(&paths[0]).contains("m-00002-of-00003.gguf is missing"));
    assert!(refusal(&renamed).contains("end its name in -00002-of-00003.gguf"));
    assert_eq!(Gguf::open_headers(&paths[0]).unwrap().missing_shards(), &paths[1..2]);
    std::fs::copy(&paths[2], &paths[1]).unwrap();
    assert!(refusal(&paths[0]).contains("m-00002-of-00003.gguf holds shard 3 of 3"));
}

#[test]
fn a_file_cut_anywhere_before_its_last_weight_is_called_truncated() {
    let (folder, file) = (TestFolder::new(), file_of(&sample_metadata(), &["a", "b"]));
    let needed = Header::parse(&file[..]).unwrap().tensors[1].end() as usize;
    for len in 1..needed {
        let message = refusal(&folder.write("cut.gguf", &file[..len]));
        assert!(message.contains("truncated"), "{len} bytes: {message}");
    }
    Gguf::open(&folder.write("cut.gguf", &file[..needed])).unwrap();
}

#[test]
fn a_foreign_file_is_called_what_it_is() {
    let folder = TestFolder::new();
    for (contents, expected) in [
        (&b""[..], "empty"),
        (&[0; 100], "unfinished download"),
        (b"\n<!DOCTYPE html><title>401</title>", "HTML"),
        (b"Entry not found", "error message"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\x40\x01\0\0\0\0\0\0{\"__metadata__\":", "safetensors"),
        (b"GGUF\0\0\0\x03", "big-endian"),
        (b"GGUF\x01\0\0\0", "version 1"),
        (b"GGUF\x03\0\0\0\xff\xff\xff\xff\xff\xff\xff\xff", "the limit is"),
    ] {
        let message = refusal(&folder.write("model.gguf", contents));
        assert!(message.contains(expected) && message.contains("model.gguf"), "{message}");
    }
    assert!(refusal(folder.path()).contains("such as"));
    assert!(refusal(&folder.path().join("absent.gguf")).contains("no such file"));
}

#[test]
fn an_unsupported_type_is_named_with_its_tensor() {
    let mut file = file_of(&Metadata::default(), &["odd"]);
    let type_at = 24 + 8 + "odd".len() + 4 + 8;
    file[type_at] = 34;
    let message = Header::parse(&file[..]).err().unwrap().to_string();
    assert!(message.starts_with("tensor odd has the unsupported type 34 (tq1_0)"), "{message}");
}

#[test]
fn a_fuzzed_header_is_refused_or_describes_sound_tensors() {
    let mut shard = sample_metadata();
    Split { index: 1, count: 3 }.describe(2, &mut shard);
    shard.set("general.alignment", 8u32);
    let seeds = [sample_metadata(), shard].map(|metadata| file_of(&metadata, &["a", "b"]));
    fuzz("gguf", 10_000, seeds, |file| {
        let Ok(Header { metadata, tensors }) = Header::parse(file) else { return false };
        assert!(tensors.iter().all(|tensor| tensor.offset < tensor.end() && tensor.bytes() > 0));
        assert!(metadata.iter().all(|(_, value)| !value.to_string().contains('\x1b')));
        Split::from_metadata(&metadata).is_ok()
    });
}
