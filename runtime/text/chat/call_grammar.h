/* The grammar of a reply's calls: each names one of the tools, with arguments that fit its schema. */
#ifndef RUNTIME_TEXT_CHAT_CALL_GRAMMAR_H
#define RUNTIME_TEXT_CHAT_CALL_GRAMMAR_H

#include "runtime/text/chat/request.h"
#include "runtime/text/schema/schema.h"

/* Returns the rule for all the calls of a reply, in the model's own dialect. */
Rule calls_rule(SchemaRules *rules, const ChatRequest *request, const SpelledDialect *dialects);
/* Returns the rule for a section that the model has opened by itself, from its first marker on. This holds
 * the model to names and arguments, and otherwise takes what the parser does. Any text may follow the
 * section. */
Rule opened_calls_rule(SchemaRules *rules, const ChatRequest *request, const SpelledDialect *dialects);

#endif
