//! Sizes as users type and read them.

use plimsoll_placement::Bytes;

#[test]
fn sizes_take_binary_and_decimal_units_in_any_case() {
    let sizes = [
        ("123", 123),
        (" 7 b ", 7),
        ("2k", 2048),
        ("2kB", 2000),
        ("3 MiB", 3 << 20),
        ("800MB", 800_000_000),
        ("1.5G", 3 << 29),
        ("1.25 gb", 1_250_000_000),
        (".5t", 1 << 39),
        ("2TB", 2_000_000_000_000),
        ("18446744073709551615", u64::MAX),
    ];
    for (text, bytes) in sizes {
        assert_eq!(text.parse(), Ok(Bytes(bytes)), "{text}");
    }
}

#[test]
fn what_is_not_a_size_is_an_error() {
    let long = format!("0.{}1G", "0".repeat(60));
    for text in
        ["", "G", "-1", "1.5", "1.2.3G", "4X", "4ib", "4é", "1e9", "18446744073709551616", "99999999T", &long]
    {
        assert!(text.parse::<Bytes>().unwrap_err().to_string().starts_with("a size cannot be"), "{text}");
    }
}

#[test]
fn sizes_are_shown_in_binary_units() {
    let shown = [0, 1023, 1024, 3 << 19, 128_452_956_160, 1 << 50].map(|bytes| Bytes(bytes).to_string());
    assert_eq!(shown, ["0 B", "1023 B", "1.0 KiB", "1.5 MiB", "119.6 GiB", "1024.0 TiB"]);
}

#[test]
fn arithmetic_saturates_and_rounds_up() {
    let most = Bytes(u64::MAX);
    assert_eq!(
        [most + Bytes(1), most * 2, most.round_up(2), most.share(3, 2), Bytes::gib(u64::MAX)],
        [most; 5]
    );
    assert_eq!(Bytes(1) - Bytes(2), Bytes::ZERO);
    assert_eq!([Bytes(10).share(1, 3), Bytes(10).round_up(0), Bytes::gib(3)], [4, 10, 3 << 30].map(Bytes));
}
