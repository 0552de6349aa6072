# Reads frequency, damping ratio and starting speed; writes 75 displacements over one second.
{
    omega = 2 * 3.14159265358979 * $1
    damped = omega * sqrt(1 - $2 * $2)
    for (i = 0.5; i < 75; i++)
        print $3 / damped * exp(-$2 * omega * i / 75) * sin(damped * i / 75) > "out.txt"
}
