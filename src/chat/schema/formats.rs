//! The values of `format` that are enforced, each as a pattern. Others are only advice.

const DATE: &str = concat!(
    r"(?!0000)(\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)",
    r"|(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29)"
);
const TIME: &str = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,30})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)";
const DURATION: &str =
    r"-?P(\d+W|(?=.)(\d+Y)?(\d+M)?(\d+D)?(T(?=.)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)";
const OCTET: &str = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";
const HEX: &str = r"[\da-fA-F]";
const LABEL: &str = r"[a-zA-Z\d]([a-zA-Z\d-]{0,61}[a-zA-Z\d])?";
const MAILBOX_WORD: &str = r"[\w!#$%&'*+/=?^`{|}~-]+";

pub fn pattern(format: &str) -> Option<String> {
    let uuid = |version: &str, variant: &str| {
        format!("{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-{variant}{HEX}{{3}}-{HEX}{{12}}")
    };
    let body = match format {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("{DATE}T{TIME}"),
        "duration" => DURATION.into(),
        "uuid" => uuid(HEX, HEX),
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => {
            uuid(&format[4..], "[89abAB]")
        }
        "email" => format!(
            r"{MAILBOX_WORD}(\.{MAILBOX_WORD})*@({LABEL}\.)+([a-zA-Z]{{2,}}|xn--[a-z\d-]*[a-z\d])"
        ),
        "hostname" => format!(r"{LABEL}(\.{LABEL})*\.?"),
        "ipv4" => ipv4(),
        "ipv6" => ipv6(),
        "uri" => uri(),
        _ => return None,
    };
    Some(format!("^({body})$"))
}

pub fn max_chars(format: &str) -> usize {
    if format == "hostname" { 253 } else { usize::MAX }
}

fn ipv4() -> String {
    format!(r"({OCTET}\.){{3}}{OCTET}")
}

/// Eight groups, of which `::` stands for one or more, and an IPv4 address for the last two.
fn ipv6() -> String {
    let (group, ipv4) = (format!("{HEX}{{1,4}}"), ipv4());
    let mut forms = vec![format!("({group}:){{6}}({group}:{group}|{ipv4})")];
    for before in 0..8usize {
        let head = vec![group.as_str(); before].join(":");
        forms.push(format!("{head}::"));
        for (last, groups) in [(&group, 1), (&ipv4, 2)] {
            let more = 7usize.checked_sub(before + groups);
            forms.extend(more.map(|more| format!("{head}::({group}:){{0,{more}}}{last}")));
        }
    }
    forms.join("|")
}

fn uri() -> String {
    let of = |others: &str| format!(r"([\w.~!$&'()*+,;={others}-]|%{HEX}{HEX})");
    let (name, user, path, query) = (of(""), of(":"), of(":@/"), of(":@/?"));
    let authority = format!(r"({user}*@)?({name}+|\[[\da-fA-F:.]+\])(:\d*)?");
    // Readers refuse a web address that has no host.
    let hostless = format!(r"(?!https?:)[a-zA-Z][a-zA-Z\d+.-]*:(?!//[^/]){path}*");
    format!(
        r"([a-zA-Z][a-zA-Z\d+.-]*://{authority}(/{path}*)?|{hostless})(\?{query}*)?(#{query}*)?"
    )
}
