#include "runtime/text/reply/markdown.h"

enum { SHORTEST_FENCE = 3 };

/* Returns the length of the fence that is open if the line ends here, or 0. */
static size_t open_fence_length(const Markdown *markdown) {
    bool is_fence = markdown->run_length >= SHORTEST_FENCE;
    if (markdown->fence_length == 0)
        return is_fence && !markdown->has_backtick ? markdown->run_length : 0;
    bool closes = markdown->run == markdown->fence && markdown->run_length >= markdown->fence_length &&
                  !markdown->has_words;
    return closes ? 0 : markdown->fence_length;
}

static void add_byte(Markdown *markdown, char byte) {
    /* A backtick after a word closes a span. */
    if (byte == '`')
        markdown->opens_span = markdown->last == '\0' || markdown->last == '(' || is_blank(markdown->last);
    bool extends_run = markdown->run_length > 0 ? byte == markdown->run : byte == '`' || byte == '~';
    if (byte == '\n') {
        char fence = markdown->fence_length > 0 ? markdown->fence : markdown->run;
        *markdown = (Markdown){.fence = fence, .fence_length = open_fence_length(markdown)};
    } else if (is_blank(byte)) {
        markdown->run_ended |= markdown->run_length > 0;
    } else if (!markdown->run_ended && extends_run) {
        markdown->run = byte;
        markdown->run_length++;
    } else {
        markdown->run_ended = markdown->has_words = true;
        markdown->has_backtick |= byte == '`';
    }
    markdown->last = byte;
}

void markdown_add(Markdown *markdown, Span text) {
    for (size_t i = 0; i < text.length; i++)
        add_byte(markdown, text.data[i]);
}

bool markdown_shows_code(Markdown markdown, Span blanks) {
    markdown_add(&markdown, blanks);
    return open_fence_length(&markdown) > 0 || (markdown.last == '`' && markdown.opens_span);
}
