/* Executes statements. As in Jinja, each pass of a loop has variables of its own, and an "if" has none. */
#include "runtime/text/jinja/syntax.h"

typedef enum { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } Flow;

static Flow execute_all(StringBuilder *out, Scope *scope, const Node *statements);

static void assign(JinjaRun *run, Scope *scope, const Node *target, Value value) {
    if (target->kind == NODE_NAME) {
        dict_set(run, &scope->variables, text_value(target->name), value);
    } else if (target->kind == NODE_ATTRIBUTE) {
        Value owner = evaluate(run, scope, target->first);
        if (owner.kind != VALUE_NAMESPACE)
            fail_type(run, "a namespace to assign to", owner);
        dict_set(run, owner.list, text_value(target->name), value);
    } else {
        const List *parts = value_items(run, value);
        const Node *name = target->items;
        size_t index = 0;
        for (; name && index < parts->count; name = name->next, index++)
            assign(run, scope, name, parts->items[index]);
        if (name || index < parts->count)
            run_fail(run, STATUS_INVALID, "%zu values do not match the names to unpack them into",
                     parts->count);
    }
}

static const List *loop_items(JinjaRun *run, Scope *inner, const Node *node) {
    const List *all = value_items(run, evaluate(run, inner->parent, node->first));
    if (!node->second)
        return all;
    List *kept = container_value(run, VALUE_LIST).list;
    for (size_t i = 0; i < all->count; i++) {
        Value item = all->items[i];
        assign(run, inner, node->items, item);
        if (value_truth(evaluate(run, inner, node->second)))
            list_add(run, kept, item);
    }
    return kept;
}

static Flow execute_loop(StringBuilder *out, Scope *scope, const Node *node) {
    JinjaRun *run = out->run;
    Scope *inner = scope_create(run, scope);
    Loop *loop = run_allocate(run, sizeof *loop);
    loop->items = loop_items(run, inner, node);
    if (!loop->items->count)
        return execute_all(out, scope_create(run, scope), node->third);
    for (; loop->index < loop->items->count; loop->index++) {
        inner->variables.count = 0;
        assign(run, inner, node->items, loop->items->items[loop->index]);
        dict_set(run, &inner->variables, string_value("loop"), (Value){.kind = VALUE_LOOP, .loop = loop});
        if (execute_all(out, inner, node->body) == FLOW_BREAK)
            break;
    }
    return FLOW_ON;
}

static Flow execute_one(StringBuilder *out, Scope *scope, const Node *node) {
    JinjaRun *run = out->run;
    switch (node->kind) {
    case NODE_IF:
        return execute_all(out, scope,
                           value_truth(evaluate(run, scope, node->first)) ? node->body : node->third);
    case NODE_FOR: return execute_loop(out, scope, node);
    case NODE_SCOPE: return execute_all(out, scope_create(run, scope), node->body);
    case NODE_BREAK: return FLOW_BREAK;
    case NODE_CONTINUE: return FLOW_CONTINUE;
    case NODE_SET: assign(run, scope, node->items, evaluate(run, scope, node->first)); break;
    case NODE_MACRO:
        dict_set(run, &scope->variables, text_value(node->name), evaluate(run, scope, node));
        break;
    default: builder_add(out, value_text(run, evaluate(run, scope, node->first)));
    }
    return FLOW_ON;
}

static Flow execute_all(StringBuilder *out, Scope *scope, const Node *statements) {
    Flow flow = FLOW_ON;
    run_enter(out->run);
    for (const Node *node = statements; node && flow == FLOW_ON; node = node->next)
        flow = execute_one(out, scope, node);
    run_leave(out->run);
    return flow;
}

Text execute(JinjaRun *run, Scope *scope, const Node *statements) {
    StringBuilder out = {.run = run};
    execute_all(&out, scope, statements);
    return builder_text(&out);
}
