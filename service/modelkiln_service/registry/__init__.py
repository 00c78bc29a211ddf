"""The component registry: built-in layers, plugin libraries, and the Python classes that the operator allows.

Any process may import these modules, except for `indexer`, which is a process of its own, and `python.probe` and
`python.integrations.worker`, which import torch and so run only in a build worker.
"""

from modelkiln_service.registry.libraries.index import LibraryStatus
from modelkiln_service.registry.lookup import Registry
from modelkiln_service.registry.records import ComponentRecord
from modelkiln_service.registry.roles import ROLES, Role
from modelkiln_service.registry.settings import RegistrySettings

__all__ = ["ROLES", "ComponentRecord", "LibraryStatus", "Registry", "RegistrySettings", "Role"]
