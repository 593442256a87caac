"""Each construct of the template language against Jinja, as transformers sets it up."""

import random
import re

import pytest
from text_support import ask, reference_template

VARIABLES = {
    "messages": [],
    "s": " Héllo, wörld\u3000\n",
    "odd": "a'b\"c\\\t\x00\x7f\x85\u200b🦙<&>",
    "n": [3, 1, 2],
    "d": {"b": 1, "A": [1.0, None, {}], "items": "key", "c": {"x": True}},
    "people": [{"name": "bo", "age": 7, "pet": {"kind": "cat"}}, {"name": "Al", "age": 7}, {"name": "Cy", "age": 3}],
    "reals": [0.1, 1e16, 1e15, 1e-4, 1e-5, -0.0, 123456789.125, 1.5e300, 5e-324, 1 / 3, 100.0],
}
# Each line holds expressions with " ; " between them.
EXPRESSIONS = r"""
1 + 2 * 3 - 4 ; 7 // 2 ; -7 // 2 ; -7 % 3 ; 7 % -3 ; 7 / 2 ; 6 / 2 ; 2 ** 10 ; 2 ** -1 ; -2 ** 2 ; 7.5 // 2 ; -7.5 % 2
1_000 ; 0x1f ; 1e3 ; true + true ; -n[0] | abs ; 1 / 0 ; 'a' + 1 ; 'a' ~ 1 ~ none ~ nothing ; 'ab' * 2 ; 2 * n ; n + [4]
1 < 2 < 3 ; 3 > 2 > 2 ; 1 == 1.0 ; 'a' < 'b' ; [1, 2] < [1, 3] ; d == d ; {'a': 1, 'b': 2} == {'b': 2, 'a': 1} ; 1 < 'a'
0 or '' or n ; 1 and 'x' ; not n ; not 1 == 2 ; 'a' if 0 ; 'a' if 0 else 'b' if 1 else 'c' ; (1, 2) ; (1,) ; () ; 1, 2
'é' in s ; 'b' in d ; 4 not in n ; 1 in nothing ; 1 in none ; none in s ; 'a' 'b' ; '\x41\u00e9\101\q\n\'' ; "}}"
{'a': {'b': 1}}['a'] ; n.0 ; n[-1] ; n[5] ; n[1:] ; n[:-1]
n[::-1] ; n[5:-9:-2] ; s[2] ; s[-3] ; s[1:4] ; s[::-2] ; s[99:]
d.c.x ; d['items'] ; d.items is callable ; d.nothing ; d.nothing.deeper ; none.x ; nothing[0] ; nothing() ; nothing + 1
d ; odd ; [odd, "it's"] ; reals ; reals | tojson ; odd | tojson ; odd | tojson(ensure_ascii=true) ; d | tojson(indent=2)
d | tojson(sort_keys=true, separators=(',', ':')) ; {1: 2, none: 3} | tojson
n | tojson(indent='\t') ; nothing | tojson
n | tojson(indent=0) ; s | trim ; 'xax' | trim('x') ; none | trim ; s | upper ; 'straße' | upper ; s | capitalize
"o'neil mc-x" | title ; "o'neil mc-x".title() ; s | length ; nothing | length ; none | length ; s | replace('l', 1, 2)
'ab'.replace('', '-') ; 'a\n\nb\n' | indent(2)
'a\n\nb' | indent('>', true, true) ; 'one two three four' | truncate(9, leeway=0)
odd | e ; '<' + '<' | safe + '>' ; '<' ~ '<' | safe ; nothing | default('x') ; '' | d('x', true) ; none | default('x')
'12' | int ; ' 1.9' | int ; 'x' | int(5) ; '1e2' | float
2.5 | round ; 2.675 | round(2) ; 2.1 | round(0, 'ceil') ; 3 | round
'%s=%03d %.2f%% %-4s|%r' % ('a', -7, 1.005, 'b', 'c') ; '%(b)s' % d ; '%s-%s' | format(1, n) ; '%s' % n
'{} {{}} {x!r} {:>4} {:.1f}'.format(1, 'a', 0.25, x='q') ; '{1}{0}'.format('a', 'b')
n | first ; s | last ; [] | first ; d | first ; n | reverse | list ; s | reverse ; n | join(', ') ; d | list ; n | sum
people | join('/', attribute='name') ; d | items | list ; nothing | items | list ; n | items | list ; d | dictsort
d | dictsort(true, reverse=true) ; {'a': 2, 'b': 1} | dictsort(by='value')
n | sort ; n | min ; people | max(attribute='age')
people | sort(attribute='age', reverse=true) ; people | map(attribute='name') | sort ; ['a', 'A', 'b'] | unique | list
people | map(attribute='pet', default=0) | list
n | map('string') | map('replace', '1', 'x') | list ; none | map('trim') | list
n | select('odd') | list ; n | reject('in', [1]) | list ; [0, 1] | select | list ; people | selectattr('pet') | list
people | rejectattr('age', 'equalto', 7) | list ; people[:1] | selectattr('pet.kind', '==', 'cat') | list
'true' if [] | select else 'false' ; n | batch(2, 0) | list ; people | sum(attribute='age') ; d | attr('b') ; n | count
s.split() ; s.split(None, 1) ; ' a b c '.rsplit(None, 1)
s.split('l') ; s.split('l', 1) ; s.rsplit('l', 1) ; ''.split(',')
s.strip() ; s.lstrip(' H') ; s.rstrip('\n') ; 'a\r\nb\n\nc'.splitlines() ; 'a\nb\n'.splitlines(true) ; s.split('')
s.startswith((' H', 'x')) ; s.endswith('x') ; s.startswith('é', 2)
s.find('l') ; s.rfind('l') ; s.find('l', 5) ; s.index('q')
s.count('l') ; s.partition('l') ; s.rpartition('l') ; s.rpartition('q') ; s.removeprefix(' H') ; s.removesuffix('q')
'-'.join(['a', 'b']) ; '-7'.zfill(4) ; 'é'.ljust(3, '.')
'é'.rjust(3) ; '12'.isdigit() ; 'a1'.isalpha() ; 'a1'.islower()
d.get('b') ; d.get('q') ; d.get('q', 1) ; d.keys() | list ; d.values() | list ; n.index(2) ; n.count(1) ; s.get('a')
range(3) | list ; range(5, 0, -2) | list ; range(*[1, 3]) | list
dict(a=1, **{'b': 2}) ; dict([(1, 2)]) ; namespace(a=1)
nothing is iterable ; nothing is sequence ; none is iterable
s is sequence ; d is mapping ; true is number ; true is integer
1 is true ; false is false ; 1.0 is float ; 6 is divisibleby 3
6 is not even ; none is sameas none ; 1 is in n ; s is lower
n is defined and 1 ; 1 if n is none else 2 ; 'trim' is filter ; strftime_now('%Y') | length ; raise_exception('no')
"""
STATEMENTS = [
    "{% for x in n %}{{ loop.index }}{{ loop.revindex0 }}{{ loop.first }}{{ loop.last }}{{ loop.length }}{% endfor %}",
    "{% for x in n if x > 1 %}{{ loop.previtem }}<{{ loop.nextitem }}{{ loop.cycle('a', 'b') }}{% endfor %}",
    "{% for x in nothing %}a{% else %}b{% endfor %}{% for k, (a, b) in [(1, 'xy')] %}{{ k ~ b }}{% endfor %}",
    "{% for x in n %}{% if x == 3 %}{% continue %}{% elif x == 2 %}{% break %}{% endif %}{{ x }}{% endfor %}",
    "{% set a = 0 %}{% for x in n %}{{ a }}{% set a = x %}{{ a }}{% endfor %}{{ a }}",
    "{% if 1 %}{% set a = 5 %}{% endif %}{{ a }}",
    "{% set ns = namespace(a=0) %}{% for x in n %}{% set ns.a = ns.a + x %}{% endfor %}{{ ns.a }}{{ ns['a'] }}",
    "{% set a, b = 1, 2 %}{% set c | upper | trim %} x{{ a }} {% endset %}{{ b ~ c }}",
    "{% macro m(a, b=a + 1, c=none) %}{{ a }}{{ b }}{{ c }}{{ late }}{% endmacro %}"
    "{% set late = 9 %}{{ m(1) ~ m(c=3, a=0) }}",
    "{% macro m(a) %}{{ a is defined }}{{ x }}{% endmacro %}{% for x in n %}{{ m() }}{% endfor %}",
    "{% macro m(k) %}{{ k }}{{ m(k - 1) if k }}{% endmacro %}{{ m(30) }}",
    "{% macro m() %}{{ varargs }}{{ kwargs }}{% endmacro %}{{ m(1, a=2) }}",
    "{% macro m() %}[{{ caller(1) }}]{% endmacro %}{% call(x) m() %}{{ x }}{% endcall %}",
    "{% filter upper %}a{% endfilter %}{% with a = 1, b = 2 %}{{ a + b }}{% endwith %}{{ a }}",
    "{% generation %}a{% endgeneration %}  {% raw %}\n{{ a }}\n  {% endraw %}\nb{%- raw -%} c {%- endraw %}",
    "{%\u00a0for\u00a0é\u00a0in\u3000n\u00a0%}{{\u00a0é\u00a0}}{% endfor %}",
    "{% if 0 %}{{ 1 | no_such_filter }}{% endif %}a\r\nb\rc\n\n",
    *[
        "{% set d.a = 1 %}",
        "{% set a, b = n %}",
        "{% for x in none %}{% endfor %}",
        "{% endif %}",
        "{% if 1 %}",
        "{{ 'a }}",
    ],
    *["{{ (1 }}", "{{ 1 + }}", "{# a", "{% raw %}a", "{{ a ? b }}", "{% for x in n %}{% endif %}", "{{ '\\u12' }}"],
]


def assert_alike(sources):
    import jinja2

    answers = ask(None, [{"template": source, "chat": VARIABLES} for source in sources])
    differences = []
    for source, answer in zip(sources, answers, strict=True):
        try:
            expected = reference_template(source).render(VARIABLES)
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError):
            expected = None
        if answer.get("text") != expected:
            differences.append((source, expected, answer))
    assert not differences, "\n".join(map(ascii, differences))


@pytest.mark.reference
def test_expressions():
    assert_alike(["{{ " + item + " }}" for line in EXPRESSIONS.strip().splitlines() for item in line.split(" ; ")])


@pytest.mark.reference
def test_statements():
    assert_alike(STATEMENTS)


@pytest.mark.reference
def test_white_space_control():
    rng = random.Random(1)

    def piece():
        left, right = rng.choice(["", "", "-", "+"]), rng.choice(["", "", "-", "+"])
        tags = [f"{{%{left} set a = 1 {right}%}}", f"{{#{left} c {right}#}}", f"{{{{{left} 1 {right.strip('+')}}}}}"]
        return rng.choice([*tags, "x", " ", "\t ", "\n", "\n", "\r\n", "\u00a0"])

    assert_alike(["".join(piece() for _ in range(10)) for _ in range(600)])


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("\n\n{{ 1 | wordwrap }}", "line 3: the filter 'wordwrap' is not supported"),
        ("{# \n #}{% extends 'a' %}", "line 2: the tag 'extends' is not supported"),
        ("{% for x in n recursive %}{% endfor %}", "line 1: recursive loops"),
        ("{{ 'a\nb' }}\n{{ raise_exception('Roles must alternate') }}", "line 3: Roles must alternate"),
        ("{{ nothing.role }}", "'nothing' is undefined"),
        ("{% break %}", "outside a loop"),
        ("{{ 2 ** 64 }}", "64 bits"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "nested more than"),
        ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "nested more than"),
        ("{{ 1" + " + 1" * 5000 + " }}", "nested more than"),
        ("{% if 1 %}" * 5000, "nested more than"),
        ("{{ n.append(n) }}{{ n | tojson }}", "nested more than"),
        ("{{ 'ab' * 10 ** 12 }}", "grows beyond"),
        ("{{ [1] * 10 ** 12 }}", "memory"),
        ("{{ range(10 ** 9) }}", "more than 100000 items"),
        ("{% set t = 'a' * 10 ** 6 %}{% for i in range(9999) %}{{ 'b' in t }}{% endfor %}", "steps"),
    ],
    ids=lambda text: text[:24],
)
def test_errors_and_limits(source, words):
    (answer,) = ask(None, [{"template": source, "chat": VARIABLES}])
    assert words in answer["error"]


def test_damaged_templates_give_text_or_an_error():
    """The driver must survive, which under the sanitizers means much more."""
    rng = random.Random(2)
    sources = STATEMENTS + ["{{ " + line.replace(" ; ", " }}{{ ") + " }}" for line in EXPRESSIONS.strip().splitlines()]
    pieces = [re.findall(r"\w+|.", source, re.DOTALL) for source in sources]
    jobs = []
    for _ in range(3000):
        words = list(rng.choice(pieces))
        for _ in range(rng.randrange(1, 4)):
            words[rng.randrange(len(words))] = rng.choice(["", rng.choice(rng.choice(pieces))])
        jobs.append({"template": "".join(words), "chat": VARIABLES})
    assert {key for answer in ask(None, jobs) for key in answer} == {"text", "error"}
