#include "io/base/message_content.h"

#include <stdio.h>

#include "io/base/basics.h"

Status message_role_parse(Span name, MessageRole *role) {
    static const struct {
        const char *name;
        MessageRole role;
    } roles[] = {{"system", MESSAGE_SYSTEM},       {"developer", MESSAGE_SYSTEM}, {"user", MESSAGE_USER},
                 {"assistant", MESSAGE_ASSISTANT}, {"tool", MESSAGE_TOOL},        {"function", MESSAGE_TOOL}};
    for (size_t i = 0; i < COUNT_OF(roles); i++) {
        if (span_equal(name, span_of(roles[i].name))) {
            *role = roles[i].role;
            return STATUS_OK;
        }
    }
    return FAIL(STATUS_INVALID,
                "a message's 'role' must be system, developer, user, assistant or tool, not '%.*s'",
                (int)min_u64(name.length, 40), name.data);
}

/* Claude Code opens its system prompt with a line that differs in every request, which would keep the prompt
 * from ever being found in a cache. */
static Span without_billing_line(Span text) {
    if (!span_starts(text, span_of("x-anthropic-billing-header:")))
        return text;
    size_t end = span_find(text, span_of("\n"));
    while (end < text.length && (text.data[end] == '\n' || text.data[end] == '\r'))
        end++;
    return span_from(text, end);
}

Status content_add_text(ContentJoiner *joiner, Span text) {
    if (joiner->role == MESSAGE_SYSTEM)
        text = without_billing_line(text);
    if (text.length == 0)
        return STATUS_OK;
    /* An assistant's parts are pieces of one reply, which had no breaks between them. */
    if (joiner->has_text && joiner->role != MESSAGE_ASSISTANT)
        TRY(joiner->append(joiner->user, span_of("\n")));
    joiner->has_text = true;
    return joiner->append(joiner->user, text);
}

Status content_add_placeholder(ContentJoiner *joiner, const json_t *part) {
    static const char *const media[] = {"image", "audio", "video"};
    const char *type = span_of_json(json_object_get(part, "type")).data;
    const char *kind = "attachment";
    for (size_t i = 0; i < COUNT_OF(media); i++)
        if (strstr(type, media[i]))
            kind = media[i];
    char placeholder[64];
    snprintf(placeholder, sizeof placeholder, "[%s omitted: this model reads only text]", kind);
    return content_add_text(joiner, span_of(placeholder));
}

const json_t *content_part_text(const json_t *part) {
    const json_t *source = json_object_get(part, "source");
    bool source_is_text = span_equal(span_of_json(json_object_get(source, "type")), span_of("text"));
    const json_t *places[] = {part, json_object_get(part, "text"), json_object_get(part, "refusal"),
                              source_is_text ? json_object_get(source, "data") : NULL};
    for (size_t i = 0; i < COUNT_OF(places); i++)
        if (json_is_string(places[i]))
            return places[i];
    return NULL;
}

static Status add_part(ContentJoiner *joiner, const json_t *part) {
    const json_t *text = content_part_text(part);
    if (text)
        return content_add_text(joiner, span_of_json(text));
    const json_t *inner = json_object_get(part, "content");
    if (json_is_array(inner) || json_is_string(inner))
        return content_add(joiner, inner);
    return joiner->add_other(joiner, part);
}

Status content_add(ContentJoiner *joiner, const json_t *content) {
    if (content && !json_is_array(content))
        return add_part(joiner, content);
    for (size_t i = 0; i < json_array_size(content); i++)
        TRY(add_part(joiner, json_array_get(content, i)));
    return STATUS_OK;
}
