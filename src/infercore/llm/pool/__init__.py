"""The models of one server. A request leases one, and one ledger of memory decides which are loaded."""

from infercore.llm.pool.member import Member as Member
from infercore.llm.pool.pool import Pool as Pool
