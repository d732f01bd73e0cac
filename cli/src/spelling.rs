//! llama.cpp's one-dash words, such as `-ngl`, which clap would read as `-n gl`.

use std::ffi::OsString;

use clap::Command;
use plimsoll_placement::FLAGS;

/// Those that are not placement flags. Most have no flag here, and are spelled out so that the error names them.
const OTHER_WORDS: [(&str, &str); 6] = [
    ("-hf", "hf-repo"),
    ("-sys", "system"),
    ("-rea", "reasoning"),
    ("-fa", "flash-attn"),
    ("-tb", "threads-batch"),
    ("-cnv", "conversation"),
];

/// The arguments with those words as their long flags. Options' values, and all after `--`, stay as they are.
pub(crate) fn rewrite(root: &Command, arguments: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let mut arguments: Vec<OsString> = arguments.collect();
    let first = arguments.iter().skip(1).position(|word| word != "--json").map_or(0, |index| index + 1);
    let Some(command) = arguments.get(first).and_then(|name| root.find_subcommand(name)) else {
        return arguments;
    };
    let words = FLAGS.iter().map(|flag| (flag.short, flag.long[0])).chain(OTHER_WORDS);
    let mut is_value = false;
    for argument in &mut arguments[first + 1..] {
        let Some(text) = argument.to_str().filter(|_| !std::mem::take(&mut is_value)) else {
            is_value = false;
            continue;
        };
        if text == "--" {
            break;
        }
        let (name, attached) = text.split_at(text.find('=').unwrap_or(text.len()));
        let long = words.clone().find(|(short, _)| short.len() > 2 && *short == name).map(|(_, long)| long);
        let names = |option: &&clap::Arg| match long.or(name.strip_prefix("--")) {
            Some(long) => {
                option.get_long() == Some(long)
                    || option.get_all_aliases().is_some_and(|all| all.contains(&long))
            }
            None => option.get_short().is_some_and(|short| name == format!("-{short}")),
        };
        is_value = attached.is_empty() && command.get_arguments().find(names).is_some_and(takes_value);
        if let Some(long) = long {
            *argument = format!("--{long}{attached}").into();
        }
    }
    arguments
}

fn takes_value(option: &clap::Arg) -> bool {
    option.get_num_args().map_or(option.get_action().takes_values(), |count| count.takes_values())
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    fn rewritten(line: &str) -> String {
        let words = super::rewrite(&crate::Cli::command(), line.split(' ').map(Into::into));
        words.join(" ".as_ref()).into_string().unwrap()
    }

    #[test]
    fn words_become_long_flags() {
        assert_eq!(
            rewritten("plimsoll run m -ngl 99 -cmoe -ts=3,1 -n 4 -hf a/b"),
            "plimsoll run m --gpu-layers 99 --cpu-moe --tensor-split=3,1 -n 4 --hf-repo a/b"
        );
    }

    #[test]
    fn json_may_come_before_the_command() {
        assert_eq!(
            rewritten("plimsoll --json plan m -ngl 0 -fa on"),
            "plimsoll --json plan m --gpu-layers 0 --flash-attn on"
        );
    }

    #[test]
    fn values_and_all_after_two_dashes_stay() {
        assert_eq!(
            rewritten("plimsoll run -p -ngl --system -ub -ub 8"),
            "plimsoll run -p -ngl --system -ub --ubatch-size 8"
        );
        assert_eq!(
            rewritten("plimsoll hold --bytes 1 -- job -ngl 3"),
            "plimsoll hold --bytes 1 -- job -ngl 3"
        );
    }
}
