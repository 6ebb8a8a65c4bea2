"""Rewrites a method so that a `Deferral` sees its calls and adds. Its branches, loops and `with` blocks stay.

    y = self.norm(conv(x))          y = _eaves.apply(_eaves.child(self, "norm"), _eaves.apply(conv, _eaves.share(x)))
    y += x                    ->    y = _eaves.add(y, x, True)
    return torch.relu(y)            return _eaves.apply(torch.relu, y)

A deferred result lives only in local variables. Every construct that is not listed here first runs the pending norm,
and sees real tensors only.
"""

import ast
import inspect
from types import FunctionType, ModuleType
from typing import Any, TypeVar

from torch import nn

from eaves.nn.fusion.liveness import last_reads

STATE = "_eaves"
"""The name of the parameter that holds the `Deferral`. It comes second, after `self`."""

Node = TypeVar("Node", bound=ast.AST)

_LATER = (ast.Lambda, ast.GeneratorExp, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
"""Their code may run at any time, so they stay as they are."""
_TENSOR_METHODS = {"relu": 0, "relu_": 0, "add": 1, "add_": 1}
_LOOK_UPS = ("__getattr__", "__getattribute__")
_VIEWS = ("items", "values", "children", "named_children")


def rewrite(definition: ast.FunctionDef, function: FunctionType, owner: type) -> str | None:
    """Rewrite a method of `owner` in place. Returns the parameter that may be passed a deferred result, if any."""
    arguments = definition.args
    own, *others = (argument.arg for argument in (*arguments.posonlyargs, *arguments.args))
    rewriter = _Rewriter(definition, function, owner, own, others[:1])
    definition.body = rewriter.block(definition.body)
    # The compiled function takes its defaults from the original, so none of these is ever evaluated.
    definition.decorator_list, definition.returns, arguments.defaults = [], None, []
    arguments.kw_defaults = [None] * len(arguments.kwonlyargs)
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    (arguments.posonlyargs or arguments.args).insert(1, ast.arg(STATE))
    return next(iter(rewriter.tracked.intersection(others[:1])), None)


def _state(method: str, at: ast.AST, *arguments: ast.expr, keywords: list[ast.keyword] | None = None) -> ast.expr:
    callee = ast.Attribute(ast.Name(STATE, ast.Load()), method, ast.Load())
    return ast.copy_location(ast.Call(ast.copy_location(callee, at), list(arguments), keywords or []), at)


def _flush(at: ast.stmt) -> ast.stmt:
    return ast.copy_location(ast.Expr(_state("flush", at)), at)


def _assign(name: str, value: ast.expr, at: ast.stmt) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), at)


def _with(node: Node, **fields: Any) -> Node:
    vars(node).update(fields)
    return node


class _Rewriter(ast.NodeTransformer):
    """There are three ways to evaluate an expression.

    `lazy` may give a deferred result. `real` gives a real value, and leaves a norm pending if it can. `visit` is for
    where no norm is pending, and leaves none.
    """

    def __init__(self, definition: ast.FunctionDef, function: FunctionType, owner: type, own: str, first: list[str]):
        nodes = [node for statement in definition.body for node in ast.walk(statement)]
        assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        scopes: list[ast.AST] = [node for node in nodes if isinstance(node, (*_LATER, ast.pattern))]
        scopes += [node.target for node in nodes if isinstance(node, ast.comprehension)]
        captured = {node.id for scope in scopes for node in ast.walk(scope) if isinstance(node, ast.Name)}
        code = function.__code__
        self.tracked = (assigned.union(first) & {*code.co_varnames, *code.co_cellvars}) - captured - {own}
        self._own = None if own in assigned else own
        self._locals = {*code.co_varnames, *code.co_cellvars, *code.co_freevars, *assigned}
        self._globals, self._owner, self._last_reads = function.__globals__, owner, last_reads(definition)

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [each for statement in statements for each in self._statement(statement)]

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                return [_assign(name, self.lazy(value) if name in self.tracked else self.real(value), node)]
            case ast.Assign(targets, value) if all(isinstance(target, ast.Name) for target in targets):
                return [_with(node, value=self.real(value))]
            case ast.Assign(targets, value):
                return [_with(node, value=self._strict(value), targets=list(map(self.visit, targets)))]
            case ast.AugAssign(ast.Name(name), operator, value) if name in self.tracked:
                old = ast.Name(name, ast.Load())
                if isinstance(operator, ast.Add):
                    return [_assign(name, _state("add", node, old, self.lazy(value), ast.Constant(True)), node)]
                return [_assign(name, _state("unwrap", node, old), node), _with(node, value=self._strict(value))]
            case ast.Expr(value) | ast.Return(ast.expr() as value):
                return [_with(node, value=self.lazy(value))]
            case ast.If(test, body, orelse) | ast.While(test, body, orelse):
                return [_with(node, test=self._test(test), body=self.block(body), orelse=self.block(orelse))]
            case ast.For(target, items, body, orelse) if _binds_only_names(target):
                return [_with(node, iter=self._iterable(items), body=self.block(body), orelse=self.block(orelse))]
            case ast.With(items, body):
                return [_flush(node), _with(node, items=list(map(self.visit, items)), body=self._enclosed(body))]
            case ast.Try(body, handlers, orelse, finalbody):
                handlers, orelse, finalbody = ([*map(self.visit, part)] for part in (handlers, orelse, finalbody))
                parts = {"body": self._enclosed(body), "handlers": handlers, "orelse": orelse, "finalbody": finalbody}
                return [_flush(node), _with(node, **parts)]
            case ast.Match(subject, cases):
                for case in cases:
                    _with(case, guard=case.guard and self.visit(case.guard), body=self.block(case.body))
                return [_with(node, subject=self._strict(subject))]
            case ast.Pass() | ast.Break() | ast.Continue() | ast.Return() | ast.Global() | ast.Nonlocal():
                return [node]
        return [_flush(node), self.visit(node)]

    def _enclosed(self, body: list[ast.stmt]) -> list[ast.stmt]:
        """A norm must run inside the `with` or `try` that it was called in."""
        first = body[0]
        return [ast.copy_location(ast.Try(self.block(body), [], [], [_flush(first)]), first)]

    def lazy(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Name(name) if name in self.tracked:
                return node if node in self._last_reads else _state("share", node, node)
            case ast.BinOp(left, ast.Add(), right):
                return _state("add", node, self.lazy(left), self.lazy(right))
            case ast.BinOp(left, ast.Mult(), right):
                return _state("multiply", node, self._read(left), self._read(right))
            case ast.IfExp(test, body, orelse):
                return _with(node, test=self._test(test), body=self.lazy(body), orelse=self.lazy(orelse))
            case ast.Call():
                return self._call(node)
        return self.real(node)

    def real(self, node: ast.expr) -> ast.expr:
        if self._may_be_deferred(node):
            return _state("unwrap", node, node if isinstance(node, ast.Name) else self.lazy(node))
        match node:
            case ast.Name() | ast.Constant():
                return node
            case ast.Attribute(owner, name):
                return _with(node, value=self._owner_of(owner, name))
            case ast.Subscript(container, index):
                return _with(node, value=self._read(container), slice=self._read(index))
            case ast.JoinedStr(parts):
                return _with(node, values=list(map(self.real, parts)))
            case ast.FormattedValue(value, _, None):
                return _with(node, value=self._read(value))
            case ast.FormattedValue():
                return _with(node, value=self._strict(node.value), format_spec=self.visit(node.format_spec))
            case ast.Slice(lower, upper, step):
                lower, upper, step = (each and self._read(each) for each in (lower, upper, step))
                return _with(node, lower=lower, upper=upper, step=step)
            case ast.Tuple(items) | ast.List(items):
                return _with(node, elts=list(map(self.real, items)))
            case ast.Starred(items):
                return _with(node, value=self._iterable(items))
            case ast.Compare(ast.Name(), [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
                return node
            case ast.Compare(left, operators, others):
                operand = self.real if all(isinstance(each, (ast.Is, ast.IsNot)) for each in operators) else self._read
                return _with(node, left=operand(left), comparators=list(map(operand, others)))
            case ast.BoolOp(_, values):
                return _with(node, values=list(map(self._test, values)))
            case ast.UnaryOp(_, value):
                return _with(node, operand=self._test(value))
            case ast.BinOp(left, _, right):
                return _with(node, left=self._read(left), right=self._read(right))
        return ast.copy_location(ast.BoolOp(ast.Or(), [_state("flush", node), self.visit(node)]), node)

    def visit(self, node: Any) -> Any:
        if isinstance(node, _LATER) or (isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)):
            return node
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name) and node.target.id in self.tracked:
            return ast.copy_location(ast.If(ast.Constant(True), [*self._statement(node), _flush(node)], []), node)
        return self._strict(node) if self._may_be_deferred(node) else self.generic_visit(node)

    def _strict(self, node: ast.expr) -> ast.expr:
        return _state("value", node, self.lazy(node))

    def _may_be_deferred(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return node.id in self.tracked
        return isinstance(node, (ast.Call, ast.IfExp)) or (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add))

    def _read(self, node: ast.expr) -> ast.expr:
        """An operand whose value is used. If it is a tensor, that may show what a pending norm would have changed."""
        if isinstance(node, (ast.Constant, ast.Slice)):
            return self.real(node)
        if isinstance(node, ast.Tuple) and not any(isinstance(each, ast.Starred) for each in node.elts):
            return _with(node, elts=list(map(self._read, node.elts)))
        return _state("read", node, self.real(node))

    def _test(self, node: ast.expr) -> ast.expr:
        return self.real(node) if isinstance(node, (ast.Compare, ast.BoolOp, ast.UnaryOp)) else self._read(node)

    def _owner_of(self, owner: ast.expr, name: str) -> ast.expr:
        """An object whose attribute is read, which may run a property."""
        is_own = isinstance(owner, ast.Name) and owner.id == self._own
        if self._is_namespace(owner) or (is_own and not isinstance(getattr(self._owner, name, None), property)):
            return owner
        if isinstance(owner, ast.Call) and self._is_builtin(owner.func, "super"):
            return ast.copy_location(ast.BoolOp(ast.Or(), [_state("flush", owner), owner]), owner)
        return _state("owner", owner, self.real(owner), ast.Constant(name))

    def _iterable(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Call(callee, arguments, keywords) if self._is_builtin(callee, "zip"):
                return _with(node, args=list(map(self._iterable, arguments)), keywords=self._keywords(keywords))
            case ast.Call(callee, [items, *start], keywords) if self._is_builtin(callee, "enumerate"):
                arguments = [self._iterable(items), *map(self._read, start)]
                return _with(node, args=arguments, keywords=self._keywords(keywords))
            case ast.Call(ast.Attribute(container, view), [], []) if view in _VIEWS:
                return _state("iterate", node, self.real(container), ast.Constant(view))
            case ast.Starred(items):
                return _with(node, value=self._strict(items))
        return _state("iterate", node, self.real(node))

    def _call(self, node: ast.Call) -> ast.expr:
        callee, arguments = node.func, node.args
        match node:
            case ast.Call(_, [_, _, *_], []) if self._is_builtin(callee, "getattr", "hasattr"):
                return _state("reflect", node, callee, *map(self.real, arguments))
            case ast.Call(_, _, []) if self._is_builtin(callee, "isinstance"):
                return _with(node, args=list(map(self.real, arguments)))
            case ast.Call(_, [ast.Name() | ast.Attribute() as only], []) if self._is_builtin(callee, "len", "range"):
                return _with(node, args=[self._read(only)])
            case ast.Call(ast.Attribute(receiver, name), _, []) if self._may_be_tensor_method(receiver, name, node):
                return _state("call_method", node, self.lazy(receiver), ast.Constant(name), *map(self.lazy, arguments))
            case ast.Call(ast.Attribute(ast.Name(name) as receiver, "mean")) if name in self.tracked:
                named = self._keywords(node.keywords)
                return _state("mean", node, self.real(receiver), *map(self.real, arguments), keywords=named)
            case ast.Call(_, [first, *rest]) if not isinstance(first, (ast.Constant, ast.JoinedStr, ast.Starred)):
                is_add = isinstance(callee, ast.Attribute) and callee.attr == "add" and not node.keywords
                rest = [*map(self.lazy if is_add and len(rest) == 1 else self.real, rest)]
                named = self._keywords(node.keywords)
                return _state(
                    "call" if rest or named else "apply",
                    node,
                    self._callee(callee),
                    self.lazy(first),
                    *rest,
                    keywords=named,
                )
            case ast.Call(_, [], [ast.keyword(str(name), first), *rest]):
                named = self._keywords(rest)
                leading = self._callee(callee), ast.Constant(name), self.lazy(first)
                return _state("call_by_keyword", node, *leading, keywords=named)
        callee = callee if self._is_builtin(callee, "super") else _state("value", callee, self._callee(callee))
        return _with(node, func=callee, args=[*map(self.visit, arguments)], keywords=[*map(self.visit, node.keywords)])

    def _callee(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Name):
            return node  # No tensor is called.
        if isinstance(node, ast.Attribute) and self._may_be_child(node):
            return _state("child", node, node.value, ast.Constant(node.attr))
        match callee := self.real(node):
            case ast.Attribute(ast.Call(ast.Attribute(ast.Name(name), "owner"), arguments)) if name == STATE:
                return _state("method", node, *arguments)
        return callee

    def _may_be_child(self, node: ast.Attribute) -> bool:
        is_own = isinstance(node.value, ast.Name) and node.value.id == self._own
        finds_as_usual = all(getattr(self._owner, name) is getattr(nn.Module, name) for name in _LOOK_UPS)
        return is_own and finds_as_usual and not hasattr(self._owner, node.attr)

    def _keywords(self, keywords: list[ast.keyword]) -> list[ast.keyword]:
        return [_with(keyword, value=self.real(keyword.value)) for keyword in keywords]

    def _may_be_tensor_method(self, receiver: ast.expr, name: str, call: ast.Call) -> bool:
        is_starred = any(isinstance(argument, ast.Starred) for argument in call.args)
        return _TENSOR_METHODS.get(name) == len(call.args) and not is_starred and self._may_be_deferred(receiver)

    def _is_builtin(self, node: ast.expr, *names: str) -> bool:
        return isinstance(node, ast.Name) and node.id in names and node.id not in self._locals | self._globals.keys()

    def _is_namespace(self, node: ast.expr) -> bool:
        return isinstance(self._global_value(node), ModuleType)

    def _global_value(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute) and self._is_namespace(node.value):
            return inspect.getattr_static(self._global_value(node.value), node.attr, None)
        return self._globals.get(node.id) if isinstance(node, ast.Name) and node.id not in self._locals else None


def _binds_only_names(target: ast.expr) -> bool:
    return not any(isinstance(node, (ast.Attribute, ast.Subscript)) for node in ast.walk(target))
