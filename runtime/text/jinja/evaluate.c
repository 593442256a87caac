/* Evaluates expressions. */
#include "runtime/text/jinja/syntax.h"

Scope *scope_create(JinjaRun *run, Scope *parent) {
    Scope *scope = run_allocate(run, sizeof *scope);
    scope->parent = parent;
    return scope;
}

static Value look_up(JinjaRun *run, const Scope *scope, Text name) {
    for (; scope; scope = scope->parent) {
        const Value *found = dict_find(run, &scope->variables, text_value(name));
        if (found)
            return *found;
    }
    const Builtin *global = builtin_find(GLOBALS, name);
    return global ? (Value){.kind = VALUE_FUNCTION, .function = {global, NULL}} : undefined_value(name);
}

static void add_arguments(JinjaRun *run, Scope *scope, const Node *arguments, JinjaCall *call) {
    for (const Node *argument = arguments; argument; argument = argument->next) {
        Value value = evaluate(run, scope, argument->first);
        if (argument->name.length) {
            dict_set(run, &call->named, text_value(argument->name), value);
        } else if (argument->variant == 0) {
            list_add(run, &call->positional, value);
        } else if (argument->variant == 1) {
            list_extend(run, &call->positional, value_items(run, value));
        } else if (value.kind == VALUE_DICT) {
            list_extend(run, &call->named, value.list);
        } else {
            fail_type(run, "a dict after **", value);
        }
    }
}

static Value call_macro(JinjaRun *run, Value macro, const JinjaCall *call) {
    Scope *scope = scope_create(run, macro.macro.scope);
    size_t index = 0;
    for (const Node *parameter = macro.macro.node->items; parameter; parameter = parameter->next, index++) {
        const Value *given = index < call->positional.count
                                 ? &call->positional.items[index]
                                 : dict_find(run, &call->named, text_value(parameter->name));
        Value value = undefined_value(parameter->name);
        if (given)
            value = *given;
        else if (parameter->first)
            value = evaluate(run, scope, parameter->first);
        dict_set(run, &scope->variables, text_value(parameter->name), value);
    }

    Value rest = container_value(run, VALUE_TUPLE);
    Value named_rest = container_value(run, VALUE_DICT);
    for (; index < call->positional.count; index++)
        list_add(run, rest.list, call->positional.items[index]);
    for (size_t i = 0; i < call->named.count; i += 2) {
        Value name = call->named.items[i];
        if (!dict_find(run, &scope->variables, name))
            dict_set(run, text_is(expect_text(run, name), "caller") ? &scope->variables : named_rest.list,
                     name, call->named.items[i + 1]);
    }
    if (!dict_find(run, &scope->variables, string_value("varargs")))
        dict_set(run, &scope->variables, string_value("varargs"), rest);
    if (!dict_find(run, &scope->variables, string_value("kwargs")))
        dict_set(run, &scope->variables, string_value("kwargs"), named_rest);
    return text_value(execute(run, scope, macro.macro.node->body));
}

/* Evaluates a call, a filter or a test. It is kept out of line so that only calls pay for its stack frame. */
__attribute__((noinline)) static Value evaluate_call(JinjaRun *run, Scope *scope, const Node *node) {
    /* Most argument lists fit here, so that a loop full of calls leaves no garbage. */
    Value positional[3];
    JinjaCall call = {.positional = {.items = positional, .capacity = COUNT_OF(positional)}};
    bool dotted = node->kind == NODE_CALL && node->first->kind == NODE_ATTRIBUTE;
    call.self = evaluate(run, scope, dotted ? node->first->first : node->first);
    add_arguments(run, scope, node->items, &call);
    run->line = node->line;
    if (node->kind == NODE_FILTER)
        return filter_apply(run, node->name, call);
    if (node->kind == NODE_TEST)
        return boolean_value(test_apply(run, node->name, call));

    const Builtin *method = dotted ? method_find(call.self.kind, node->first->name) : NULL;
    if (method)
        return builtin_call(run, method, call);
    Value callee = dotted ? value_attribute(run, call.self, node->first->name) : call.self;
    if (callee.kind == VALUE_MACRO)
        return call_macro(run, callee, &call);
    if (callee.kind != VALUE_FUNCTION)
        fail_type(run, "a function or macro", callee);
    call.self = callee.function.self ? *callee.function.self : NONE;
    return builtin_call(run, callee.function.builtin, call);
}

static Value evaluate_container(JinjaRun *run, Scope *scope, const Node *node) {
    Value result = container_value(run, (ValueKind)node->variant);
    for (const Node *item = node->items; item; item = item->next) {
        Value value = evaluate(run, scope, item);
        if (result.kind == VALUE_DICT) {
            item = item->next;
            dict_set(run, result.list, value, evaluate(run, scope, item));
        } else {
            list_add(run, result.list, value);
        }
    }
    return result;
}

static Value evaluate_comparison(JinjaRun *run, Scope *scope, const Node *links, Value left) {
    for (const Node *link = links; link; link = link->next) {
        Value right = evaluate(run, scope, link->first);
        if (!value_truth(value_operate(run, (Operator)link->variant, left, right)))
            return boolean_value(false);
        left = right;
    }
    return boolean_value(true);
}

static Value evaluate_slice(JinjaRun *run, Scope *scope, const Node *bounds, Value object) {
    Value start = evaluate(run, scope, bounds);
    Value stop = evaluate(run, scope, bounds->next);
    return value_slice(run, object, start, stop, evaluate(run, scope, bounds->next->next));
}

/* Evaluates the kinds of node that begin by evaluating their first operand. */
static Value evaluate_operation(JinjaRun *run, Scope *scope, const Node *node) {
    Value first = evaluate(run, scope, node->first);
    switch (node->kind) {
    case NODE_ATTRIBUTE: return value_attribute(run, first, node->name);
    case NODE_SUBSCRIPT: return value_subscript(run, first, evaluate(run, scope, node->second));
    case NODE_SLICE: return evaluate_slice(run, scope, node->items, first);
    case NODE_NOT: return boolean_value(!value_truth(first));
    case NODE_AND: return value_truth(first) ? evaluate(run, scope, node->second) : first;
    case NODE_OR: return value_truth(first) ? first : evaluate(run, scope, node->second);
    case NODE_COMPARE: return evaluate_comparison(run, scope, node->items, first);
    case NODE_CHOICE: return evaluate(run, scope, value_truth(first) ? node->second : node->third);
    default: return value_operate(run, (Operator)node->variant, first, evaluate(run, scope, node->second));
    }
}

Value evaluate(JinjaRun *run, Scope *scope, const Node *node) {
    Value value;
    run->line = node->line;
    run_enter(run);
    switch (node->kind) {
    case NODE_LITERAL: value = node->value; break;
    case NODE_NAME: value = look_up(run, scope, node->name); break;
    case NODE_CONTAINER: value = evaluate_container(run, scope, node); break;
    case NODE_CAPTURE: value = text_value(execute(run, scope_create(run, scope), node->body)); break;
    case NODE_MACRO: value = (Value){.kind = VALUE_MACRO, .macro = {node, scope}}; break;
    case NODE_CALL:
    case NODE_FILTER:
    case NODE_TEST: value = evaluate_call(run, scope, node); break;
    default: value = evaluate_operation(run, scope, node);
    }
    run->line = node->line;
    run_leave(run);
    return value;
}
