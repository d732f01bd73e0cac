//! The folder and its files: absent, unwritable, damaged or stale.

use std::fs::{self, File};

use plimsoll_holds::{LONGEST_LABEL, Ledger};

use crate::children::Child;
use crate::{hold, labels, lease_files, ledger, record};

const RECORD: &str =
    r#"{"version":1,"job":false,"holds":[{"device":"CPU","bytes":1073741824,"used":0,"label":"a"}]}"#;

#[test]
fn an_absent_folder_has_no_holds_until_locking_creates_it() {
    let (parent, _) = ledger();
    let folder = parent.path().join("a/b");
    let ledger = Ledger::new(folder.clone());
    assert_eq!(ledger.holds().unwrap(), []);
    assert!(!parent.path().join("a").exists());
    let _lease = record(&ledger, "a");
    assert_eq!(fs::read_to_string(&lease_files(&folder)[0]).unwrap().trim_end(), RECORD);
}

#[test]
fn a_folder_that_cannot_be_created_is_unwritable() {
    let (parent, _) = ledger();
    let file = parent.path().join("file");
    fs::write(&file, "").unwrap();
    for folder in [file.join("holds"), file] {
        let ledger = Ledger::new(folder.clone());
        assert_eq!(ledger.holds().unwrap(), []);
        let error = ledger.lock().unwrap_err();
        assert!(error.is_unwritable());
        assert!(error.to_string().starts_with(&format!("cannot record holds in {folder:?}: ")), "{error}");
    }
}

#[test]
fn a_record_that_cannot_be_read_is_an_error_while_its_holder_lives() {
    let (folder, ledger) = ledger();
    let mut child = Child::start(&folder, "hold");
    child.hear();
    let path = &lease_files(&folder)[0];
    let cases = [
        ("", "is unreadable: it is damaged at line 1, column 0"),
        (r#"{"version":1}"#, "is unreadable: it is damaged at line 1, column 13"),
        (r#"{"version":2,"holds":7}"#, "has format 2, and only 1 is known"),
    ];
    for (text, why) in cases {
        fs::write(path, text).unwrap();
        for error in [ledger.holds().unwrap_err(), ledger.lock().unwrap().holds().unwrap_err()] {
            assert_eq!(error.to_string(), format!("cannot tell what memory is held, because {path:?} {why}"));
            assert!(!error.is_unwritable());
        }
    }
    child.kill();
    assert_eq!(ledger.holds().unwrap(), []);
    assert!(lease_files(&folder).is_empty());
}

#[test]
fn a_holder_of_unknown_identity_counts_while_its_lock_is_taken() {
    let (folder, ledger) = ledger();
    let lock = File::create(folder.path().join("hold-stranger.lock")).unwrap();
    lock.lock().unwrap();
    fs::write(folder.path().join("hold-stranger.json"), RECORD).unwrap();
    assert_eq!(ledger.holds().unwrap(), [hold("a")]);
    lock.unlock().unwrap();
    assert_eq!(ledger.holds().unwrap(), []);
    assert!(lease_files(&folder).is_empty());
}

#[test]
fn half_made_leases_are_removed_only_under_the_lock_and_other_files_never() {
    let (folder, ledger) = ledger();
    for name in ["hold-cut.lock", "hold-cut.tmp", "notes.json"] {
        fs::write(folder.path().join(name), "{").unwrap();
    }
    assert_eq!((ledger.holds().unwrap().len(), lease_files(&folder).len()), (0, 3));
    assert_eq!(ledger.lock().unwrap().holds().unwrap(), []);
    assert_eq!(lease_files(&folder), [folder.path().join("notes.json")]);
}

#[test]
fn labels_are_one_short_line_whoever_wrote_them() {
    let (folder, ledger) = ledger();
    let _lease = record(&ledger, &format!("../a\n\x1b[2J\u{202e}{}", "é".repeat(100_000)));
    assert_eq!(labels(&ledger), [format!("../a  [2J {}", "é".repeat(LONGEST_LABEL - 10))]);
    fs::write(&lease_files(&folder)[0], RECORD.replace(r#""a""#, r#""a\nb""#)).unwrap();
    assert_eq!(labels(&ledger), ["a b"]);
}
