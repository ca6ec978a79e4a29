//! Tokenizers, data sets, downloads and generation, as a program uses them.

use std::error::Error as _;
use std::path::{Path, PathBuf};
use std::{fs, io};

use gradmesh::data::{
    Batch, BatchInfo, ChatTemplate, Dataset, ImageDataset, Message, Subset, TextDataset,
    TextOptions, Tokenizer,
};
use gradmesh::generate::{Generator, Sampling};
use gradmesh::models::{Llama, Vocabulary};
use gradmesh::{Device, Error, IGNORED_TARGET, Result, Tensor, hub};
use tempfile::{TempDir, tempdir};

use crate::support::{assert_fails, cpu};

fn write(folder: &TempDir, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.path().join(name);
    fs::write(&path, content).unwrap();
    path
}

fn ids(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

/// Collates the samples `local` as one rank's part of the batch of the samples `whole`.
fn batch_of(dataset: &impl Dataset, local: &[usize], whole: &[usize]) -> Result<Batch> {
    let info = dataset.batch_info(&mut whole.iter().copied())?;
    let samples = local.iter().map(|&index| dataset.sample(index)).collect::<Result<_>>()?;
    dataset.collate(&cpu(), samples, &info)
}

#[test]
fn plain_text_makes_windows_that_are_the_rows_of_a_batch() -> Result<()> {
    let folder = tempdir().unwrap();
    let text = TextDataset::open([write(&folder, "a.txt", "abcdefgh")], &Tokenizer::bytes(), 3)?;
    assert_eq!((text.len(), text.max_len(), text.is_uniform()), (2, 3, true));
    assert_eq!(text.batch_info(&mut (0..2))?, BatchInfo::new(6).with_max_len(3));

    let batch = batch_of(&text, &[1, 0], &[1, 0])?;
    assert_eq!(batch.inputs.shape(), [2, 3]);
    assert_eq!(batch.inputs.to_ids()?, ids("defabc"));
    assert_eq!(batch.targets.to_ids()?, ids("efgbcd"));
    assert_eq!(batch_of(&text, &[], &[0])?.inputs.shape(), [0, 3]);
    assert_fails(text.sample(2), &["no sample 2"]);
    Ok(())
}

#[test]
fn records_are_packed_and_only_their_completions_are_targets() -> Result<()> {
    let folder = tempdir().unwrap();
    let lines = r#"{"prompt": "ab", "completion": "c"}
                   {"prompt": "d", "completion": "efghi"}"#;
    let records = TextDataset::open([write(&folder, "a.jsonl", lines)], &Tokenizer::bytes(), 4)?;
    assert_eq!(Vec::from_iter(records.sample(0)?.target_mask()), [false, false, true]);
    assert_eq!(records.batch_info(&mut (0..2))?, BatchInfo::new(5).with_max_len(4));

    let batch = batch_of(&records, &[0, 1], &[0, 1])?;
    assert_eq!(batch.inputs.shape(), [1, 6]);
    assert_eq!(batch.targets.to_ids()?, [vec![IGNORED_TARGET], ids("cefgh")].concat());
    assert_eq!(batch.context.positions(), Some(vec![0, 1, 0, 1, 2, 3]));

    let [change] = &records.changes()[..] else { panic!("{:?}", records.changes()) };
    assert_eq!(change.description, "1 record cut to seq_len 4, which leaves out 1 token");
    assert!(change.loses_data);
    Ok(())
}

#[test]
fn tokenizing_reports_its_progress_through_all_files() -> Result<()> {
    let folder = tempdir().unwrap();
    let paths = [write(&folder, "a.txt", "abc"), write(&folder, "b.txt", "defgh")];
    let mut reports = Vec::new();
    TextOptions::new(2)
        .on_progress(|progress| reports.push((progress.done, progress.total)))
        .open(paths, &Tokenizer::bytes())?;
    assert_eq!(reports, [(0, 8), (3, 8), (8, 8)]);
    Ok(())
}

#[test]
fn bad_settings_are_errors_that_name_no_flag() {
    let (folder, bytes) = (tempdir().unwrap(), Tokenizer::bytes());
    let text = [write(&folder, "a.txt", "xyz")];
    assert_fails(TextDataset::open(&text, &bytes, 0), &["seq_len is 0"]);
    assert_fails(TextDataset::open(&text, &bytes, usize::MAX), &["too short", "seq_len 2 or less"]);
    assert_fails(TextDataset::open(&text[..0], &bytes, 2), &["no data"]);
    let small = TextOptions::new(2).vocabulary(&Vocabulary::new(122, 8));
    assert_fails(small.open(&text, &bytes), &["token id 122"]);
    let images = write(&folder, "images-idx3-ubyte", "");
    assert_fails(TextDataset::open([images], &bytes, 2), &["ImageDataset"]);
    assert_fails(ChatTemplate::new(&bytes), &["no chat template", "set_chat_template"]);
    assert_fails(Tokenizer::from_folder(folder.path().join("gone")), &["no such folder"]);
}

#[test]
fn errors_keep_their_causes() {
    let (folder, mut bytes) = (tempdir().unwrap(), Tokenizer::bytes());
    let missing = TextDataset::open([folder.path().join("gone.txt")], &bytes, 2).unwrap_err();
    assert!(matches!(missing.without_source(), Error::Input(text) if text.contains("not exist")));
    let cause = missing.source().unwrap().downcast_ref::<io::Error>().unwrap();
    assert_eq!(cause.kind(), io::ErrorKind::NotFound);

    let malformed = TextDataset::open([write(&folder, "a.jsonl", "{]")], &bytes, 2).unwrap_err();
    assert!(malformed.source().unwrap().is::<serde_json::Error>());
    write(&folder, "tokenizer.json", "{]");
    let malformed = Tokenizer::from_folder(folder.path()).unwrap_err();
    assert!(malformed.source().unwrap().is::<serde_json::Error>());
    bytes.set_chat_template(write(&folder, "chat.jinja", "{% if")).unwrap();
    assert!(ChatTemplate::new(&bytes).unwrap_err().source().unwrap().is::<minijinja::Error>());
}

#[test]
fn a_chat_template_renders_conversations_and_prompts() -> Result<()> {
    let source = "{% for m in messages %}\
        {{ raise_exception('no tools') if m.role == 'tool' }}{{ m.role }}: {{ m.content }};\
        {% endfor %}{{ 'assistant: ' if add_generation_prompt }}";
    let (folder, mut tokenizer) = (tempdir().unwrap(), Tokenizer::bytes());
    tokenizer.set_chat_template(write(&folder, "turns.jinja", source))?;
    let template = ChatTemplate::new(&tokenizer)?;
    tokenizer.save(folder.path().join("model"))?;
    assert_eq!(
        fs::read(folder.path().join("model/chat_template.jinja")).unwrap(),
        source.as_bytes()
    );

    let chat = [Message::system("be"), Message::user("hi"), Message::assistant("ho")];
    assert_eq!(template.render(&chat)?, "system: be;user: hi;assistant: ho;");
    assert_eq!(template.render_prompt(&chat[..2])?, "system: be;user: hi;assistant: ");
    assert_fails(template.render(&[Message::new("tool", "")]), &["no tools"]);
    Ok(())
}

#[test]
fn images_are_scaled_and_labelled() -> Result<()> {
    let folder = tempdir().unwrap();
    let header = [0, 0, 8, 3, 0, 0, 0, 2, 0, 0, 0, 28, 0, 0, 0, 28];
    write(&folder, "train-images-idx3-ubyte", [&header[..], &[51; 784], &[255; 784]].concat());
    write(&folder, "train-labels-idx1-ubyte", [0, 0, 8, 1, 0, 0, 0, 2, 7, 4]);
    let images = ImageDataset::open([folder.path()])?;
    assert_eq!(images.batch_info(&mut (0..2))?, BatchInfo::new(2));

    let batch = batch_of(&images, &[1, 0], &[1, 0])?;
    assert_eq!(batch.inputs.shape(), [2, 1, 28, 28]);
    assert_eq!(batch.inputs.to_vec()?, [[1.0; 784], [0.2; 784]].concat());
    assert_eq!(batch.targets.to_ids()?, [4, 7]);
    Ok(())
}

/// Sample `i` is the number `i`, and has `i` targets.
#[derive(Debug)]
struct Numbers(usize);

impl Dataset for Numbers {
    type Sample = u32;

    fn len(&self) -> usize {
        self.0
    }

    fn sample(&self, index: usize) -> Result<u32> {
        Ok(index as u32)
    }

    fn collate(&self, device: &Device, samples: Vec<u32>, _: &BatchInfo) -> Result<Batch> {
        let numbers = Tensor::from_ids(device, &samples, &[samples.len()])?;
        Ok(Batch::new(numbers.clone(), numbers))
    }

    fn batch_info(&self, indices: &mut dyn ExactSizeIterator<Item = usize>) -> Result<BatchInfo> {
        Ok(BatchInfo::new(indices.sum()))
    }
}

fn samples_of(subset: &Subset<Numbers>) -> Result<Vec<u32>> {
    (0..subset.len()).map(|index| subset.sample(index)).collect()
}

#[test]
fn each_sample_is_either_held_out_or_trained_on() -> Result<()> {
    for total in 1..40 {
        for count in 0..total {
            let split = Subset::hold_out(Numbers(total), count)?;
            let mut all = [samples_of(&split.training)?, samples_of(&split.held_out)?].concat();
            all.sort_unstable();
            assert!(all.into_iter().eq(0..total as u32), "{count} of {total}");
        }
    }
    assert_fails(Subset::hold_out(Numbers(3), 3), &["none to train on"]);
    Ok(())
}

#[test]
fn a_subset_describes_its_samples_and_not_the_first_of_the_data_set() -> Result<()> {
    let held_out = Subset::hold_out(Numbers(10), 2)?.held_out;
    assert_eq!(batch_of(&held_out, &[0, 1], &[0, 1])?.inputs.to_ids()?, [4, 9]);
    assert_eq!(held_out.batch_info(&mut (0..2))?.targets, 13);
    assert_fails(held_out.sample(2), &["no sample 2"]);
    assert_eq!(held_out.fingerprint(), "2 held-out samples of 10 samples");
    assert_eq!(Subset::whole(Numbers(10)).fingerprint(), "10 samples");
    Ok(())
}

#[test]
fn a_local_model_gives_pytorchs_text_and_returns_to_training() -> Result<()> {
    let reference = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference/tied");
    let folder = hub::download_model(reference.to_str().unwrap())?;
    let expected = fs::read(folder.join("expected.json")).unwrap();
    let expected: serde_json::Value = serde_json::from_slice(&expected).unwrap();
    let [prompt, text] = ["prompt", "text"].map(|key| expected[key].as_str().unwrap());

    let (model, tokenizer) = (Llama::load(&folder, &cpu())?, Tokenizer::bytes());
    let vocabulary = Vocabulary::new(model.config().vocab_size, 64);
    let generator = || Generator::new(&model, &tokenizer, vocabulary.clone());
    model.train();
    let greedy = generator().generate(prompt, 24)?;
    assert_eq!(format!("{prompt}{greedy}"), text);
    assert!(model.is_training());

    let end = greedy.as_bytes()[10];
    let stopped = generator().stop_at([end.into()]).generate(prompt, 24)?;
    assert_eq!(Some(stopped.as_str()), greedy.split(char::from(end)).next());

    let with = |sampling| generator().sampling(sampling).generate(prompt, 24);
    let hot = || Sampling::with_temperature(5.0);
    assert_eq!(with(hot().top_k(1))?, greedy);
    assert_ne!(with(hot().seed(1))?, with(hot().seed(2))?);
    assert_fails(with(hot().top_k(0)), &["top_k is 0"]);
    assert_fails(with(Sampling::with_temperature(f32::NAN)), &["temperature is NaN"]);
    assert_fails(generator().generate("", 1), &["prompt is empty"]);
    Ok(())
}
