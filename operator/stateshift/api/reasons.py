"""The stable identifiers that conditions, alerts and `docs/runbooks.md` use."""

from enum import StrEnum


class Step(StrEnum):
    """The steps of a run. Each is a condition type."""

    PLANNED = "Planned"
    RENAMED = "Renamed"
    PENDING_RECORDED = "PendingRecorded"
    SOURCE_MARKED = "SourceMarked"
    DESTINATION_ADDED = "DestinationAdded"
    SOURCE_DROPPED = "SourceDropped"
    PENDING_CLEARED = "PendingCleared"
    REWRITTEN = "Rewritten"
    REVERTED = "Reverted"


class Reason(StrEnum):
    # Normal operation.
    APPLIED = "Applied"
    REACHABLE = "Reachable"
    RUNNING = "Running"
    NOT_APPLIED = "NotApplied"

    # Transient: a retry may succeed.
    LOCK_HELD = "LockHeld"
    LOCK_LOST = "LockLost"
    MOVE_PENDING = "MovePending"
    STATE_CHANGED = "StateChanged"
    SUPERSEDED = "Superseded"
    INTERRUPTED = "Interrupted"
    STORAGE_UNAVAILABLE = "StorageUnavailable"
    STORE_NOT_FOUND = "StoreNotFound"
    SECRET_NOT_FOUND = "SecretNotFound"
    TEMPLATES_NOT_FOUND = "TemplatesNotFound"
    DEPENDENCY_NOT_READY = "DependencyNotReady"
    DEPENDENCY_NOT_FOUND = "DependencyNotFound"

    # The manifest needs a change or an approval.
    AWAITING_APPROVAL = "AwaitingApproval"
    INVALID_SPEC = "InvalidSpec"
    INVALID_STACK = "InvalidStack"
    INVALID_ADDRESS = "InvalidAddress"
    INVALID_INPUT = "InvalidInput"
    STACK_NOT_FOUND = "StackNotFound"
    ADDRESS_NOT_FOUND = "AddressNotFound"
    DESTINATION_OCCUPIED = "DestinationOccupied"
    IDENTITY_MISMATCH = "IdentityMismatch"
    NEEDS_TWO_RUNS = "NeedsTwoRuns"
    UNSAFE_MOVE = "UnsafeMove"
    AMBIGUOUS = "Ambiguous"
    RESOURCE_CHANGED = "ResourceChanged"
    WOULD_DELETE = "WouldDelete"
    NAME_SPENT = "NameSpent"
    LIMIT_EXCEEDED = "LimitExceeded"
    INTERLOCK_REQUIRED = "InterlockRequired"
    DEPENDENCY_CYCLE = "DependencyCycle"

    # The store or its credentials are misconfigured.
    BUCKET_NOT_FOUND = "BucketNotFound"
    ACCESS_DENIED = "AccessDenied"
    STORAGE_REFUSED = "StorageRefused"
    CREDENTIALS_MISSING = "CredentialsMissing"
    NOT_ALLOWED = "NotAllowed"
    WRONG_STORE = "WrongStore"
    WRONG_ACCOUNT = "WrongAccount"
    CANNOT_DECRYPT = "CannotDecrypt"
    LOCK_MODE_REQUIRED = "LockModeRequired"

    # The state needs a repair.
    DAMAGED_STATE = "DamagedState"
    UNSUPPORTED_STATE = "UnsupportedState"
    UNFINISHED_DEPLOY = "UnfinishedDeploy"
    UNFINISHED_MOVE = "UnfinishedMove"
    DIVERGED = "Diverged"
    DRIFTED = "Drifted"

    # Rollbacks.
    UNDONE = "Undone"
    ABANDONED = "Abandoned"
    RUN_NOT_FOUND = "RunNotFound"
    CANNOT_UNDO = "CannotUndo"
    VERSION_NOT_FOUND = "VersionNotFound"
    NOTHING_TO_REVERT = "NothingToRevert"
    PARTIAL = "Partial"

    INTERNAL_ERROR = "InternalError"
