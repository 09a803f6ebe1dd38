"""The rules of the Penn Treebank tokenizer of CoreNLP 3.4.1, which the COCO protocol runs.

They reproduce its special cases: "tree.The" is one token, and "cannot" is two.
"""

import html
import re
import unicodedata
from collections.abc import Callable
from typing import NamedTuple


class Rule(NamedTuple):
    pattern: re.Pattern[str]
    normalize: Callable[[str], str]


def make_rule(token: str, *, lookahead: str = "", normalize: Callable[[str], str] = str) -> Rule:
    """`lookahead` must follow `token`. It counts toward the match length, and is scanned again."""
    return Rule(re.compile(f"(?P<token>{token})(?:{lookahead})"), normalize)


def match_any(words: str) -> str:
    """Return a case-insensitive pattern for any of `words`, the longest first."""
    return f"(?i:{'|'.join(sorted(words.split(), key=len, reverse=True))})"


def match_capitalised(words: str) -> str:
    """Return a pattern for any of `words` with an upper-case first letter."""
    return f"(?=[A-Z]){match_any(words)}"


def drop_token(token: str) -> str:
    return ""


def normalize_apostrophes(token: str) -> str:
    return re.sub(OPENING_QUOTE, "`", re.sub(APOSTROPHE, "'", token))


def escape_brackets(token: str) -> str:
    return token.replace("(", "-lrb-").replace(")", "-rrb-")


def normalize_quotes(token: str) -> str:
    singles = normalize_apostrophes(token).replace("\u203a", "'")
    return re.sub("[\u201d\xbb\x94]", "''", re.sub("[\u201c\xab\x93]", "``", singles))


def normalize_fraction(token: str) -> str:
    return unicodedata.normalize("NFKC", token).replace("\N{FRACTION SLASH}", "/")


def remove_soft_hyphens(token: str) -> str:
    return token.replace("\N{SOFT HYPHEN}", "")


# Python's word characters also take in fractions, superscripts and all that the protocol drops above U+FFFF.
NOT_ALPHANUMERIC = (
    r"\W_\xb2\xb3\xb9\xbc-\xbe\u2070\u2074-\u2089\u2150-\u2182\u2460-\u2793\U00010000-\U0010ffff"
)
ALPHANUMERIC = f"[^{NOT_ALPHANUMERIC}]"
LETTER = rf"[^\d{NOT_ALPHANUMERIC}]"
MARK = r"[\xad\u02c2-\u02df\u02e5-\u036f\u0483-\u0487\u0591-\u05bd\u064b-\u065e\u0900-\u0903\u093c-\u094e]"
APOSTROPHE = "(?:['\u2019\x92]|&apos;)"
OPENING_QUOTE = "[`\u2018\u201b\u2039\x91]"
INNER_QUOTE = f"(?:{APOSTROPHE}|[`\u2018\u201b\x91])"

PLAIN_WORD = f"(?:{LETTER}|{MARK})(?:{ALPHANUMERIC}|{MARK})*"
WORD = f"{PLAIN_WORD}(?:[.!?]{PLAIN_WORD})*"
CLITIC = f"{APOSTROPHE}{match_any('s m d re ve ll')}"
NOT = f"[nN]{INNER_QUOTE}[tT]"
INITIALS = r"[A-Za-z](?:\.[A-Za-z])*"
PART = f"(?:[dDoOlL]{INNER_QUOTE}{ALPHANUMERIC})?{ALPHANUMERIC}+"
COMPOUND = f"{PART}(?:[-_\u058a\u2010\u2011]{PART})*"
DOTTED_COMPOUND = r"[A-Za-z0-9][A-Za-z0-9.,\xad]*(?:-(?:[A-Za-z](?:\.[A-Za-z])+\.|[A-Za-z0-9\xad]+))+"
ALTERNATIVE = "[A-Za-z0-9]+(?:-[A-Za-z]+){0,2}"
COMPANY = "[A-Z]+(?:(?:&amp;|[+&])[A-Z]+)+"
NAME = "[A-Za-z][A-Za-z0-9_:.-]*"
TAG = rf"""<(?:[!?][A-Za-z-][^>]*|/{NAME} *|{NAME}(?: +{NAME}(?: *= *(?:"[^"]*"|'[^']*'))?)* */? *)>"""
URL_PATH = r'[^ "<>|()]+[^ "<>|.!?(){},-]'
EXTENSION = match_any(
    """bat bmp c cgi class cpp dll doc docx exe gif gz h htm html jar java jpeg jpg mov mp3 pdf php pl png ppt
    ps py sql tar txt wav x xml zip"""
)

# Abbreviations keep their full stop. Those in the first group may also end a sentence.
CLOSING_ABBREVIATION = "|".join(
    [
        match_any(
            r"""jan feb mar apr jun jul aug sep sept oct nov dec mon tue tues wed thu thurs fri
            ala ariz calif colo conn ct dak fla ga ind kan kans ky md mich minn mo mont neb nev okla penn
            tenn va vt wis wisc wyo inc co cos corp ltd plc bancorp bhd assn univ intl sys rt
            pte ptes pty ptys ppte pptes ppty pptys tel est ext sq jr sr bros ph\.d ed\.d blvd rd bldg esq
            etc al seq"""
        ),
        match_capitalised("ark az del ill la mass miss ore pa tex wash"),
    ]
)
LEADING_ABBREVIATION = match_any(
    """mr mrs ms dr drs prof profs sen sens rep reps atty attys lt col gen messrs gov govs adm rev maj sgt
    cpl pvt capt st ste ave pres lieut hon brig cmdr comdr pfc spc supt supts det mt ft adj adv asst assoc
    ens insp mlle mme msgr sfc invt elec natl mfg mtg dept vs alex wm jos cie cf treas ph"""
)
NUMBERING_ABBREVIATION = match_any("ca fig figs prop no nos art pp op")
SENTENCE_OPENER = match_capitalised(
    r"""a about according additionally after an as at but earlier he her here however if in it last many
    more mr\. ms\. now once one other our she since so some such that the their then there these they this
    we what when while yet you"""
)
SYMBOLS = {
    "(": "-lrb-",
    ")": "-rrb-",
    "[": "-lsb-",
    "]": "-rsb-",
    "{": "-lcb-",
    "}": "-rcb-",
    "\N{CENT SIGN}": "cents",
    "\N{POUND SIGN}": "#",
    **dict.fromkeys("\x80\N{CURRENCY SIGN}\N{EURO-CURRENCY SIGN}\N{EURO SIGN}", "$"),
}

RULES = (
    # Markup
    make_rule(TAG),
    make_rule("&(?i:amp|lt|gt);", normalize=lambda token: html.unescape(token.lower())),
    make_rule("&(?i:quot|apos|nbsp|mdash|ndash);", normalize=drop_token),
    make_rule("&#[0-9]+;"),
    # Words and contractions
    make_rule(
        "(?i:can(?=not)|gon(?=na)|wan(?=na)|got(?=ta)|lem(?=me)|gim(?=me))", lookahead="(?i:not|na|ta|me)"
    ),
    make_rule("'[tT]", lookahead="(?i:is|was)"),
    make_rule(WORD, lookahead=CLITIC, normalize=remove_soft_hyphens),
    make_rule("[A-Za-z]*[A-MO-Za-mo-z]", lookahead=NOT),
    make_rule(WORD, normalize=remove_soft_hyphens),
    make_rule(f"{APOSTROPHE}(?i:n{APOSTROPHE}?|em|till?|cause|[2-9]0s)"),
    make_rule(f"{match_any('l d j ol dunkin somethin')}{APOSTROPHE}"),
    make_rule(f"[A-HJ-XZn]{INNER_QUOTE}{LETTER}{{2,}}"),
    make_rule(f"{LETTER}+[aeiouyAEIOUY]{INNER_QUOTE}[aeiouA-Z]{LETTER}*"),
    make_rule(match_any(r"cont'd\. nor'easter c'mon e'er s'mores ev'ry li'l nat'l o'o")),
    make_rule(f"[yY]{APOSTROPHE}", lookahead=LETTER),
    make_rule(CLITIC, lookahead="[^A-Za-z]", normalize=normalize_apostrophes),
    make_rule(NOT, lookahead="[^A-Za-z]", normalize=normalize_apostrophes),
    # Addresses
    make_rule(f"(?i:https?)://{URL_PATH}"),
    make_rule(rf'(?i:www)\.(?:[^ "<>|.!?(){{}},]+\.)+[A-Za-z]{{2,4}}(?:/{URL_PATH})?'),
    make_rule(rf"""(?:[^ "`'<>|.!?(){{}}$,-_]+\.)+(?i:com|net|org|edu)(?:/{URL_PATH})?"""),
    make_rule(r'<?[A-Za-z0-9][^ "<>|(){}]*@(?:[^ "<>|(){}.]+\.)*[^ "<>|(){}.]+>?'),
    make_rule(f"@[A-Za-z_][A-Za-z0-9_]*|#(?:{LETTER}|{MARK})+"),
    # Numbers
    make_rule(r"\d{1,2}[-/]\d{1,2}[-/]\d{2,4}"),
    make_rule(r"[-+]?(?:\d*(?:[.:,]\d+)+|\d+)"),
    make_rule("[\u2070\xb9\xb2\xb3\u2074-\u2079]+|[\u2080-\u2089]+"),
    make_rule(r"(?:\d{1,4}[- ])?\d{1,4}(?:\\?/|\u2044)\d{1,4}"),
    make_rule("[\xbc-\xbe\u2153\u2154]", normalize=normalize_fraction),
    make_rule(rf"{APOSTROPHE}\d\d", lookahead=" "),
    make_rule(
        r"(?:\(\d{2,3}\) ?|\+{0,2}(?:\d{2,4}[- ])?\d{2,4}[- ])\d{3,4}[- ]?\d{3,5}", normalize=escape_brackets
    ),
    make_rule(r"[A-Z]*\$"),
    # Abbreviations
    make_rule("[A-Za-z]", lookahead=rf"\. (?:(?:{SENTENCE_OPENER}|{TAG}) |\Z)"),
    make_rule(rf"(?:{CLOSING_ABBREVIATION})\.", lookahead=".{1,2}"),
    make_rule(rf"{LEADING_ABBREVIATION}\."),
    make_rule(rf"{INITIALS}\."),
    make_rule(rf"{NUMBERING_ABBREVIATION}\.", lookahead=r" ?\d"),
    *(make_rule(rf"{word}\.", lookahead="[,;:]") for word in (WORD, COMPOUND, DOTTED_COMPOUND, COMPANY)),
    # Compounds
    make_rule(rf"(?:{ALPHANUMERIC}+\.)+{EXTENSION}", lookahead="[ .?!,]"),
    make_rule(COMPOUND),
    make_rule(DOTTED_COMPOUND, normalize=remove_soft_hyphens),
    make_rule(rf"{ALTERNATIVE}(?:\\?/{ALTERNATIVE}){{1,2}}"),
    make_rule(COMPANY, normalize=lambda token: token.replace("&amp;", "&")),
    make_rule(match_any(r"pro- anti- c\+\+ c# f# -lrb- -rrb- -lsb- -rsb- -lcb- -rcb-")),
    # Punctuation and symbols
    make_rule("'", lookahead="[A-Za-z][^ ]"),
    make_rule(CLITIC, normalize=normalize_apostrophes),
    make_rule(NOT, normalize=normalize_apostrophes),
    make_rule(r"[<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]]", lookahead="[^A-Za-z0-9]", normalize=escape_brackets),
    make_rule(r"[-^x=~<>']_[-^x=~<>']|\([-^x=~<>'][_.]?[-^x=~<>']\)", normalize=escape_brackets),
    make_rule("''|[`\u2018-\u201f\u2039\u203a\xab\xbb\x91-\x94]{1,2}", normalize=normalize_quotes),
    make_rule(r"-{2,4}(?!-)|\.{3,5}", normalize=drop_token),
    make_rule(r"-+|[?!]+|\*+|(?:\\\*){1,3}|_+|#+|@+|<<|>>"),
    make_rule(f"[{re.escape(''.join(SYMBOLS))}]", normalize=SYMBOLS.__getitem__),
    make_rule(
        r"[%&+,./:;<=>\\^|~\xa1\xa5-\xa9\xac\xae-\xb7\xb8\xbf\xd7\xf7\u060c\u061b\u061f\u0964\u0965\u0e3f"
        r"\u2016\u2017\u2020-\u2023\u2030-\u2038\u203b\u203e-\u2042\u2044\u207a-\u207e\u208a-\u208e\u20a4"
        r"\u2100-\u214f\u2155-\u215e\u2190-\u2bff\u3001\u3002\u3012\u30fb\uff01-\uff65\uffe0\uffe1\uffe5\uffe6]"
    ),
    make_rule(".", normalize=drop_token),
)
