"""Static training patterns. Each returns a model and its step, as `gradplan plan` wants them."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.models import WIDTH, Chain, Parts, cost, data


def layer():
    return nn.Linear(WIDTH, WIDTH)


def once(net):
    cost(net(data())).backward()


def twice(net):
    cost(net(data()) - net(data())).backward()


def reentrant(function, x):
    return checkpoint(function, x, use_reentrant=True)


def plain():
    return Chain(3), once


def segments():
    return Chain(3, reentrant=True), once


def two_forwards():
    return Chain(3), twice


def two_forwards_through_segments():
    return Chain(3, reentrant=True), twice


def two_forwards_through_non_reentrant_segments():
    return Chain(3, reentrant=False), twice


def two_forwards_with_a_stem():
    return Parts(lambda m, x: reentrant(m.b, m.a(x)), a=layer(), b=layer()), twice


def repeated_layer():
    return Chain(2, reentrant=True), lambda net: cost(net(data(), [0, 1, 1])).backward()


def repeated_first_layer():
    return Chain(2, reentrant=True), lambda net: cost(net(data(), [0, 0, 1])).backward()


def nested():
    def forward(m, x):
        return reentrant(lambda h: reentrant(m.a, m.b(h)), m.a(x))

    return Parts(forward, a=layer(), b=layer()), once


def tied_into_a_segment():
    def forward(m, tokens):
        return reentrant(lambda h: h @ m.table.weight.T, m.a(m.table(tokens)))

    model = Parts(forward, table=nn.Embedding(20, WIDTH), a=layer())
    return model, lambda net: cost(net(torch.randint(20, (5,)))).backward()


def idle_layer():
    return Chain(3), lambda net: cost(net(data(), [0, 2])).backward()


def two_heads():
    return Chain(3), lambda net: cost(net(data(), [0, 1]) + net(data(), [0, 2])).backward()


def used_in_the_loss():
    model = Parts(lambda m, x: m.a(x), a=layer(), scale=nn.Parameter(torch.ones(())))
    return model, lambda net: cost(net(data()) * model.scale).backward()


def output_left_out():
    model = Parts(lambda m, x: {"main": m.a(x), "aux": m.b(x)}, a=layer(), b=layer())
    return model, lambda net: cost(net(data())["main"]).backward()


def segment_behind_an_output_left_out():
    model = Parts(lambda m, x: (m.a(x), reentrant(m.b, x)), a=layer(), b=layer())
    return model, lambda net: cost(net(data())[0]).backward()


def reference_pass():
    def step(net):
        x = data()
        policy = net(x)
        with torch.no_grad():
            reference = net(x.detach().flip(0))
        cost(policy - reference).backward()

    return Chain(3, reentrant=True), step


def gradient_penalty():
    def step(net):
        x = data()
        (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        (cost(net(data())) + slope.square().sum()).backward()

    return Chain(2), step


def accumulation():
    def step(net):
        with getattr(net, "no_sync", torch.enable_grad)():
            once(net)
        once(net)

    return Chain(3), step


def bypassed():
    model = Chain(2)
    return model, lambda net: cost(model.forward(data())).backward()


def detached_segment():
    model = Parts(lambda m, x: m.b(reentrant(m.a, x.detach())), a=layer(), b=layer())
    return model, once


PATTERNS = {
    pattern.__name__: pattern
    for pattern in [
        *(plain, segments, two_forwards, two_forwards_through_segments),
        *(two_forwards_through_non_reentrant_segments, two_forwards_with_a_stem, repeated_layer),
        *(repeated_first_layer, nested, tied_into_a_segment, idle_layer, two_heads),
        *(used_in_the_loss, output_left_out, reference_pass, gradient_penalty, accumulation),
        *(bypassed, detached_segment, segment_behind_an_output_left_out),
    ]
}
