//! A schema's regular expressions, which are JavaScript's or Python's, in the compiler's dialect.

/// Look-aheads in zod's patterns that say no more than the `format` beside them does.
const IMPLIED: [(&str, &[&str]); 2] =
    [("email", &[r"(?!\.)", r"(?!.*\.\.)"]), ("duration", &["(?!.*W)", r"(?=\d|T\d)", r"(?=\d)"])];

/// Patterns that a string matches all of exactly if it matches `pattern`, given that it has this `format`.
pub fn translate(pattern: &str, format: Option<&str>) -> Vec<String> {
    let mut rest = String::new();
    for (_, c, is_escaped) in characters(pattern) {
        // To the compiler, these two escapes are the edges of a word.
        if is_escaped && !matches!(c, '<' | '>') {
            rest.push('\\');
        }
        rest.push(c);
    }
    for implied in IMPLIED.iter().filter(|(name, _)| Some(*name) == format).flat_map(|(_, all)| *all) {
        rest = rest.replace(implied, "");
    }
    let Some(mut body) =
        rest.strip_prefix('^').filter(|body| !structure(body).any(|(_, c, depth)| (c, depth) == ('|', 0)))
    else {
        return vec![rest];
    };
    let mut all = Vec::new();
    while body.starts_with("(?=")
        && let Some((end, ..)) = structure(body).find(|&(_, c, depth)| (c, depth) == (')', 0))
        && !body[end + 1..].starts_with(['?', '*', '+', '{'])
    {
        all.push(format!("^(?:{})", &body[3..end]));
        body = &body[end + 1..];
    }
    all.push(format!("^{body}"));
    all
}

/// Whether it has a look-ahead or a look-behind, which the compiler lacks.
pub fn looks_around(pattern: &str) -> bool {
    structure(pattern)
        .any(|(at, ..)| ["(?=", "(?!", "(?<=", "(?<!"].iter().any(|start| pattern[at..].starts_with(start)))
}

/// Each character but a backslash that escapes, with its place and whether it is escaped.
fn characters(pattern: &str) -> impl Iterator<Item = (usize, char, bool)> {
    let mut all = pattern.char_indices();
    std::iter::from_fn(move || {
        let (at, c) = all.next()?;
        let escaped = if c == '\\' { all.next() } else { None };
        Some(escaped.map_or((at, c, false), |(at, c)| (at, c, true)))
    })
}

/// The parentheses and bars that are not literal, each with its place and the number of groups around it.
fn structure(pattern: &str) -> impl Iterator<Item = (usize, char, usize)> {
    let mut depth = 0usize;
    let mut in_class = false;
    characters(pattern).filter(|&(.., is_escaped)| !is_escaped).filter_map(move |(at, c, _)| {
        in_class = c == '[' || (in_class && c != ']');
        if in_class || !"(|)".contains(c) {
            return None;
        }
        let outside = depth.saturating_sub(usize::from(c == ')'));
        depth = outside + usize::from(c == '(');
        Some((at, c, outside))
    })
}
