"""Sets and changes a policy. site.test and other.test are the two addresses given."""

import sys

from e2b import Sandbox

site, other = sys.argv[1:]


def reached(sandbox, *targets):
    script = 'for t in %s; do curl -s -o /dev/null -m 60 http://$t && echo $t; done; true'
    return sandbox.commands.run(script % " ".join(targets), timeout=300).stdout.split()


sandbox = Sandbox.create(
    network={"allow_out": ["site.test"], "deny_out": lambda ctx: [ctx.all_traffic]},
    metadata={"aenv.sendLimitMbps": "50"},
)
network = sandbox.get_info().network
assert (network["allow_out"], network["deny_out"]) == (["site.test"], ["0.0.0.0/0"]), network
assert reached(sandbox, "site.test", "other.test", other) == ["site.test"]

sandbox.update_network({"deny_out": [site]})
assert reached(sandbox, "site.test", "other.test") == ["other.test"]

sandbox.update_network({"allow_internet_access": False})
assert sandbox.get_info().allow_internet_access is False
assert reached(sandbox, site, other) == []
print(sandbox.sandbox_id)
