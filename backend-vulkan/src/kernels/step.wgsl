{# Reads what `step.rs` lays out. #}
struct Token { id: u32, position: u32, table: u32, pool_entries: u32 }

struct Span { sequence: u32, position: u32, len: u32, first: u32 }

fn token_at(row: u32) -> Token {
    let words = batch_words(row);
    return Token(words.x, words.y, words.z, words.w);
}

fn span_at(index: u32) -> Span {
    let words = batch_words(args.spans_at + index);
    return Span(words.x, words.y, words.z, words.w);
}

fn output_at(row: u32) -> u32 { return batch_word(args.outputs_at + row); }

// Where the page table of a token's sequence starts.
fn table_of(token: Token, pool: u32) -> u32 { return args.pages_at + pool * token.pool_entries + token.table; }
