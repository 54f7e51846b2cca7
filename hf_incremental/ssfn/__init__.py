"""The SSFN head: labels learned in closed form on top of a frozen encoder."""
