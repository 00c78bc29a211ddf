"""From a name to a component: the built-ins, the operator's libraries, and Python classes that the operator allows."""

from modelkiln_service.registry.libraries.index import LibraryStatus
from modelkiln_service.registry.lookup import Registry
from modelkiln_service.registry.records import ComponentRecord
from modelkiln_service.registry.roles import ROLES, Role
from modelkiln_service.registry.settings import RegistrySettings

__all__ = ["ROLES", "ComponentRecord", "LibraryStatus", "Registry", "RegistrySettings", "Role"]
