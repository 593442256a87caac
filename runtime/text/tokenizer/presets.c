/* GGUF gives a byte-level tokenizer's pipeline only as a name. These are the pipelines behind the names,
 * as the models' own tokenizers define them. */
#include "io/base/basics.h"
#include "runtime/text/tokenizer/internal.h"

#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define SYMBOLS " ?[^\\s\\p{L}\\p{N}]+"
#define SPACES "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define DIGIT "\\p{N}"
#define DIGITS_3 "\\p{N}{1,3}"

#define GPT2 "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+|" SYMBOLS "|\\s+(?!\\S)|\\s+"
#define GPT4(digits) CONTRACTION "|" LEAD "\\p{L}+|" digits "|" SYMBOLS "[\\r\\n]*|" SPACES
#define QWEN35 CONTRACTION "|" LEAD "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|" SPACES
#define SEED_CODER CONTRACTION "|" LEAD "\\p{L}+|\\p{N}|" SYMBOLS "|" SPACES
#define BAILING CONTRACTION "|" LEAD "\\p{L}+|\\p{N}|" SYMBOLS "[\\r\\n]*|\\s*[\\r\\n]|\\s+(?!\\S)|\\s+"

/* Words that end where lower case turns to upper. */
#define UPPER(except) "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}" except "]"
#define LOWER(except) "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}" except "]"
#define CASED_WORDS(except, tail)                                                                            \
    LEAD UPPER(except) "*" LOWER(except) "+" tail "|" LEAD UPPER(except) "+" LOWER(except) "*" tail
#define GPT4O CASED_WORDS("", CONTRACTION "?") "|" DIGITS_3 "|" SYMBOLS "[\\r\\n/]*|" SPACES
#define TEKKEN CASED_WORDS("", "") "|" DIGIT "|" SYMBOLS "[\\r\\n/]*|" SPACES
#define KIMI                                                                                                 \
    "\\p{Han}+|" CASED_WORDS("&&[^\\p{Han}]", CONTRACTION "?") "|" DIGITS_3 "|" SYMBOLS "[\\r\\n]*|" SPACES

#define DEEPSEEK_CJK "[\\x{800}-\\x{9FA5}\\x{AC00}-\\x{D7FF}]+"
/* DeepSeek's own pattern lists the cased letters that it matches. This one lists the few that it does not. */
#define DEEPSEEK_LETTERS                                                                                     \
    "\\s?[^\\P{L&}\\x{560}-\\x{588}\\x{10C7}-\\x{10FF}\\x{1C80}-\\x{1C8F}\\x{2D00}-\\x{2D2D}"                \
    "\\x{A790}-\\x{AB6F}\\x{10570}-\\x{105BC}\\x{10D50}-\\x{10D85}\\x{16E40}-\\x{1DFFF}]+"
#define DEEPSEEK_SYMBOLS                                                                                     \
    "\\s?[!-/:-~\\x{FF01}-\\x{FF0F}\\x{FF1A}-\\x{FF5E}\\x{2018}-\\x{201F}\\x{3000}-\\x{3002}]+"
#define DEEPSEEK3_CJK "[\\x{4E00}-\\x{9FA5}\\x{3040}-\\x{30FF}]+"
#define DEEPSEEK3_WORDS                                                                                      \
    "[!-/:-@\\[-`{-~][A-Za-z]+|[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+"

const char GPT2_PATTERN[] = GPT2;

enum { NFC = 1, WHOLE_WORDS = 2, WANTS_BOS = 4, MAX_PATTERNS = 6 };

typedef struct {
    const char *names; /* separated by spaces */
    unsigned options;
    const char *patterns[MAX_PATTERNS];
} Preset;

// NOLINTBEGIN(bugprone-suspicious-missing-comma): the patterns are put together from parts
static const Preset PRESETS[] = {
    {"default", 0, {"[\\p{P}$+<=>^~|]+", GPT2, "\\p{N}+", "[0-9]{3}"}},
    {"falcon", 0, {"[\\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}"}},
    {"gpt-2 phi-2 jais gigachat a.x-4.0 mellum exaone4 trillion granite-docling", 0, {GPT2}},
    {"olmo mpt", NFC, {GPT2}},
    {"starcoder refact smollm codeshell exaone minerva-7b mellum2", 0, {DIGIT, GPT2}},
    {"command-r", NFC, {DIGIT, GPT2}},
    {"llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0", WHOLE_WORDS | WANTS_BOS, {GPT4(DIGITS_3)}},
    {"dbrx smaug-bpe", 0, {GPT4(DIGITS_3)}},
    {"glm4 glm5 chatglm-bpe", WHOLE_WORDS, {GPT4(DIGITS_3)}},
    {"qwen2 deepseek-r1-qwen", NFC, {GPT4(DIGIT)}},
    {"stablelm2 hunyuan grok-2 solar-open kormo megrez", 0, {GPT4(DIGIT)}},
    {"qwen35", NFC, {QWEN35}},
    {"bailingmoe bailingmoe2 llada-moe", NFC, {BAILING}},
    {"gpt-4o llama4 kanana2 inkling2", WHOLE_WORDS, {GPT4O}},
    {"minimax-m2", NFC, {GPT4O}},
    {"tekken pixtral", WHOLE_WORDS | WANTS_BOS, {TEKKEN}},
    {"kimi-k2", WHOLE_WORDS, {KIMI}},
    {"minicpm5", WHOLE_WORDS, {DIGITS_3, GPT4("\\p{N}+")}},
    {"seed-coder", 0, {SEED_CODER}},
    {"deepseek-llm",
     0,
     {"[\\r\\n]", DEEPSEEK_LETTERS, DEEPSEEK_SYMBOLS, "(?<!\\s)\\s++$", DEEPSEEK_CJK, "\\p{N}+"}},
    {"deepseek-coder", 0, {"[\\r\\n]", "\\s?\\p{L}+", "\\s?\\p{P}+", DEEPSEEK_CJK, DIGIT}},
    {"deepseek-v3 joyai-llm hunyuan-dense",
     0,
     {DIGITS_3, DEEPSEEK3_CJK, DEEPSEEK3_WORDS "[\\r\\n]*|" SPACES}},
    {"spark2_5", 0, {DIGITS_3, DEEPSEEK3_CJK, DEEPSEEK3_WORDS "|[\\r\\n]|\\s+(?!\\S)|\\s+", DIGIT}},
};
// NOLINTEND(bugprone-suspicious-missing-comma)

static const Preset *find_preset(const char *name) {
    for (size_t i = 0; i < COUNT_OF(PRESETS); i++) {
        for (const char *at = PRESETS[i].names; *at; at += strspn(at, " ")) {
            Span candidate = {at, strcspn(at, " ")};
            if (span_equal(candidate, span_of(name)))
                return &PRESETS[i];
            at += candidate.length;
        }
    }
    return NULL;
}

Status preset_apply(Tokenizer *tokenizer, const char *name, bool *wants_bos) {
    const Preset *preset = find_preset(name);
    if (!preset)
        return FAIL(
            STATUS_UNSUPPORTED,
            "the pre-tokenizer \"%.80s\" (tokenizer.ggml.pre) is not supported; use the model's Hugging "
            "Face folder, whose tokenizer.json spells it out",
            name);
    tokenizer->whole_words = preset->options & WHOLE_WORDS;
    *wants_bos = preset->options & WANTS_BOS;
    if (preset->options & NFC)
        TRY(normaliser_add_unicode(tokenizer, "NFC"));
    for (size_t i = 0; i < MAX_PATTERNS && preset->patterns[i]; i++)
        TRY(splitter_add_pattern(tokenizer, preset->patterns[i], SPLIT_ISOLATE));
    return STATUS_OK;
}
