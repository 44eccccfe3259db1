"""The value simulator. It is unforgiving: whatever could go wrong on a device is a Fault here."""
